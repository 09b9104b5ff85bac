"""A script as written for AWS's SMDDP. smrun's stand-in gives the backend `smddp` to NCCL.

On a CPU it goes to gloo, so such a run shows the interface and the averaging, not NCCL.
"""

import argparse
import json
import os
from pathlib import Path

import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

dist.init_process_group(backend="smddp")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = Path(os.environ["SM_CHANNEL_TRAIN"], "train.jsonl").read_text().splitlines()
rows = [tokenizer(json.loads(line)["text"], truncation=True, max_length=512) for line in lines[rank::world]]
loader = DataLoader(
    rows,
    batch_size=2,
    sampler=RandomSampler(rows, num_samples=2 * args.steps),
    collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
parallel = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for step, batch in enumerate(loader, 1):
    loss = parallel(**batch.to(device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach()
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step} loss {mean:.4f}")

if rank == 0:
    model.save_pretrained(os.environ["SM_MODEL_DIR"])
    tokenizer.save_pretrained(os.environ["SM_MODEL_DIR"])
dist.destroy_process_group()
