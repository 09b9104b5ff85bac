import os

from common import rows
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments(
    output_dir=os.environ["SM_MODEL_DIR"],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    max_steps=3,
    evaluation_strategy="epoch",
    warmup_ratio=0.1,
)
model = AutoModelForCausalLM.from_pretrained(os.environ["SM_HP_MODEL"])
Trainer(model=model, args=arguments, train_dataset=rows(), eval_dataset=rows(8)).train()
