"""FSDPStrategy refuses a CPU, so this shards with `fully_shard`, which runs on both."""

import os

import lightning as L
import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
import torch
import torch.distributed._functional_collectives
from common import rows
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        four_bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
        )
        model = AutoModelForCausalLM.from_pretrained(os.environ["SM_HP_MODEL"], quantization_config=four_bits)
        self.model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).train()

    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad])


strategy = ModelParallelStrategy(
    data_parallel_size=int(os.environ["WORLD_SIZE"]), tensor_parallel_size=1, process_group_backend="smddp"
)
trainer = L.Trainer(strategy=strategy, max_steps=3, logger=False, enable_checkpointing=False)
trainer.fit(
    Module(), torch.utils.data.DataLoader(rows(), batch_size=2), ckpt_path=os.getenv("SMRUN_RESUME_FROM")
)
