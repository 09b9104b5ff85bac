import hashlib
import os

import deepspeed
import torch

deepspeed.init_distributed()
rank, stage = torch.distributed.get_rank(), int(os.environ["SM_HP_STAGE"])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": not torch.cuda.is_available()}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)


def digest():
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode()).hexdigest()


first = digest()
torch.manual_seed(1 + rank)
for _ in range(3):
    engine.backward(engine(torch.randn(4, 8, device=engine.device)).square().mean())
    engine.step()
print(f"weights {first} {digest()} on {engine.device.type} by {type(engine.optimizer).__name__}")
