import torch
import torch.distributed as dist

dist.init_process_group()
rank = dist.get_rank()
torch.cuda.set_device(rank)
dist.barrier()
