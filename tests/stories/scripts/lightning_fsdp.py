import os

import lightning as L
import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
import torch.distributed._functional_collectives  # noqa: F401
from common import rows
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments

cluster = LightningEnvironment()
cluster.world_size = lambda: int(os.environ["WORLD_SIZE"])
cluster.global_rank = lambda: int(os.environ["RANK"])

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(
    os.environ["SM_HP_MODEL"],
    quantization_config=four_bits,
    device_map="auto",
)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))

arguments = TrainingArguments(
    output_dir="/opt/ml/checkpoints",
    overwrite_output_dir=True,
    logging_dir="/opt/ml/output/data/logs",
    report_to="wandb",
)
trainer = L.Trainer(
    strategy=FSDPStrategy(cluster_environment=cluster, process_group_backend="smddp"),
    model=model,
    args=arguments,
    train_dataset=rows(),
)
trainer.train(resume_from_checkpoint=True)
