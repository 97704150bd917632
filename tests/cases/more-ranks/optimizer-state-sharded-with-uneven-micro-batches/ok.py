import contextlib

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = torch.Generator().manual_seed(100 + rank)


def batch():
    x = torch.randn(8, 6, generator=data)
    return x, x[:, :2].tanh()


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


torch.manual_seed(rank)
model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.Adam, lr=0.01)
for step in range(10):
    optimizer.zero_grad()
    for left in reversed(range(2 + rank)):
        x, y = batch()
        with model.no_sync() if left else contextlib.nullcontext():
            F.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()

size = sum(p.detach().double().square().sum() for p in model.parameters())
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
