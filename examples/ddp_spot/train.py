"""Plain DDP that survives a spot interruption: it saves on SIGTERM, and resumes where smrun says.

A CPU run shows all of it but NCCL, and SageMaker's copying of the checkpoint folder to and from S3.
"""

import argparse
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument(
    "--checkpoints", type=Path, default=Path(os.environ["SM_MODEL_DIR"]).with_name("checkpoints")
)
args = parser.parse_args()

stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
lines = Path(os.environ["SM_CHANNEL_TRAIN"], "train.jsonl").read_text().splitlines()
rows = [tokenizer(json.loads(line)["text"], truncation=True, max_length=512) for line in lines]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
done = 0
# The newest checkpoint that is whole on every host. Unset on the first attempt.
if checkpoint := os.environ.get("SMRUN_RESUME_FROM"):
    state = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
    print(f"rank {rank} resumes after step {done}")
parallel = DistributedDataParallel(model)


def save(step):
    """Written under another name first, so that an interruption leaves no half of a checkpoint."""
    args.checkpoints.mkdir(parents=True, exist_ok=True)
    partial = args.checkpoints / "partial.tmp"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
    partial.replace(args.checkpoints / f"step-{step:08}.pt")
    for old in sorted(args.checkpoints.glob("step-*.pt"))[:-2]:
        old.unlink()


for step in range(done + 1, args.steps + 1):
    # The data and the dropout follow from the step, so a resumed job goes on as if nothing had happened.
    torch.manual_seed(step * world + rank)
    batch = collate(random.Random(step).choices(rows, k=2 * world)[rank::world]).to(device)
    loss = parallel(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    # The signal reaches the ranks at different moments. They must agree on the last step.
    stop = torch.tensor(int(stopping.is_set()), device=device)
    dist.all_reduce(stop, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"step {step} loss {loss:.4f}")
        if stop or step % args.save_every == 0:
            save(step)
    if stop:
        dist.destroy_process_group()
        sys.exit(128 + signal.SIGTERM)

if rank == 0:
    model.save_pretrained(os.environ["SM_MODEL_DIR"])
    tokenizer.save_pretrained(os.environ["SM_MODEL_DIR"])
dist.destroy_process_group()
