import os

from common import rows
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments(
    os.environ["SM_MODEL_DIR"], per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3
)
model = AutoModelForCausalLM.from_pretrained(os.environ["SM_HP_MODEL"])
Trainer(model=model, args=arguments, train_dataset=rows()).train()
