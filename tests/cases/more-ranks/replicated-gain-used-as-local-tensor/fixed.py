import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, distribute_tensor

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = torch.Generator().manual_seed(100 + rank)


def batch():
    x = torch.randn(8, 6, generator=data)
    return x, x[:, :2].tanh()


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


mesh = init_device_mesh("cpu", (world,))
model = nn.ParameterDict({"gain": distribute_tensor(torch.ones(2), mesh, [Replicate()])})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    x, y = batch()
    optimizer.zero_grad()
    gain = model["gain"].to_local(grad_placements=[Partial()])
    F.mse_loss(gain * x[:, :2], y).backward()
    optimizer.step()

parts = [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in model.parameters()]
size = sum(p.double().square().sum() for p in parts)
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
