"""The smallest FSDP + QLoRA fine-tune. FSDP itself is set up in accelerate_config.yaml.

Without GPUs accelerate uses DDP in place of FSDP, so a CPU run shows 4-bit LoRA on all ranks, not sharding.
"""

import argparse
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

# First, because it joins the ranks and picks this one's GPU, onto which the model is then loaded.
config = SFTConfig(
    output_dir=os.environ["SM_OUTPUT_DATA_DIR"],
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=2e-4,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
# FSDP shards only floating tensors of one type. So the 4-bit weights are stored as bf16, like all others.
model = AutoModelForCausalLM.from_pretrained(
    args.model,
    dtype=torch.bfloat16,
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16,
    ),
)
trainer = SFTTrainer(
    model=model,
    args=config,
    train_dataset=load_dataset("json", data_dir=os.environ["SM_CHANNEL_TRAIN"], split="train"),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model(os.environ["SM_MODEL_DIR"])
