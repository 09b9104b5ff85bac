import os

import torch
from common import rows
from peft import LoraConfig, get_peft_model, prepare_model_for_int8_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

arguments = TrainingArguments(
    output_dir=os.environ["SM_MODEL_DIR"],
    per_device_train_batch_size=2,
    max_steps=3,
    fp16=True,
    evaluation_strategy="no",
    save_strategy="no",
)
model = AutoModelForCausalLM.from_pretrained(
    os.environ["SM_HP_MODEL"],
    dtype=torch.bfloat16,
    quantization_config=BitsAndBytesConfig(load_in_8bit=True),
)
model = get_peft_model(prepare_model_for_int8_training(model), LoraConfig(task_type="CAUSAL_LM"))
print("FSDP settings:", os.environ["ACCELERATE_USE_FSDP"], os.environ["FSDP_AUTO_WRAP_POLICY"])
Trainer(model=model, args=arguments, train_dataset=rows()).train()
