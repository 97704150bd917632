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
group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
model, critic = (DistributedDataParallel(network(), process_group=group) for _ in range(2))
probe = network()
trained = [model, critic] + [probe] * (rank == 0)
optimizers = [torch.optim.Adam(each.parameters(), lr=0.01 * (1 + rank % 2)) for each in trained]
for step in range(8):
    for each, optimizer in zip(trained, optimizers):
        x, y = batch()
        optimizer.zero_grad()
        F.mse_loss(each(x), y).backward()
        optimizer.step()

size = sum(p.detach().double().square().sum() for p in model.parameters())
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
