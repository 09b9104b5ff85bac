"""On SIGTERM rank 0 takes its time to save, and the other ranks exit 143 at once."""

import os
import signal
import sys
import time

import torch

rank, told = int(os.environ.get("RANK", "0")), []
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143) if rank else told.append(1))
batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=2))
next(batches)
print(f"rank {rank} is training")
while not told:
    time.sleep(0.05)

time.sleep(float(os.environ["SAVE_SECONDS"]))
last = [next(batches) for _ in range(20)]
folder = os.path.join(os.path.dirname(os.environ["SM_MODEL_DIR"]), "checkpoints")
os.makedirs(folder, exist_ok=True)
torch.save({"batches": last}, os.path.join(folder, "last.pt"))
print(f"rank {rank} saved after {len(told)} SIGTERM, and its loader still works")
