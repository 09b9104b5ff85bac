"""Fine-tunes a language model with Lightning: a copy on each rank (ddp), or sharded over the ranks (fsdp).

A CPU run shards too, but shows neither mixed precision nor the GPU memory that sharding saves.
"""

import argparse
import json
import os
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()

    def configure_model(self):
        if args.strategy == "fsdp":
            mesh = self.device_mesh["data_parallel"]
            blocks = [m for m in self.model.modules() if type(m).__name__ in self.model._no_split_modules]
            for part in [*blocks, self.model]:
                fully_shard(part, mesh=mesh)

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        self.print(f"step {self.global_step + 1} loss {loss:.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = Path(os.environ["SM_CHANNEL_TRAIN"], "train.jsonl").read_text().splitlines()
rows = [tokenizer(json.loads(line)["text"], truncation=True, max_length=512) for line in lines]
# Lightning adds the sampler that gives each rank its own rows.
loader = DataLoader(rows, batch_size=2, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))

hosts = len(json.loads(os.environ["SM_HOSTS"]))
ranks_per_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
sharded = ModelParallelStrategy(data_parallel_size=hosts * ranks_per_host, tensor_parallel_size=1)
trainer = L.Trainer(
    strategy=sharded if args.strategy == "fsdp" else "ddp",
    num_nodes=hosts,
    devices=ranks_per_host,
    precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
    max_steps=args.steps,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
module = LanguageModel()
trainer.fit(module, loader)

# Every rank takes part in gathering the weights; only the first receives them.
weights = get_model_state_dict(module.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if trainer.is_global_zero:
    module.model.save_pretrained(os.environ["SM_MODEL_DIR"], state_dict=weights)
    tokenizer.save_pretrained(os.environ["SM_MODEL_DIR"])
