import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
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
model = DistributedDataParallel(network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(20):
    x, y = batch()
    optimizer.zero_grad()
    with model.no_sync():
        F.mse_loss(model(x), y).backward()
    with torch.no_grad():
        climbs = [0.05 * p.grad for p in model.parameters()]
        for p, climb in zip(model.parameters(), climbs):
            p += climb
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    with torch.no_grad():
        for p, climb in zip(model.parameters(), climbs):
            p -= climb
    optimizer.step()

size = sum(p.detach().double().square().sum() for p in model.parameters())
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
