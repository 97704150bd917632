import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = torch.Generator().manual_seed(100 + rank)


def batch():
    x = torch.randn(8, 6, generator=data)
    return x, x[:, :2].tanh()


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 6), network())
model[0].requires_grad_(False)
mesh = init_device_mesh("cpu", (world,))
for part in (model[0], model[1][0], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(14):
    if step == 6:
        model[0].requires_grad_(True)
    for micro in range(3):
        model.set_requires_gradient_sync(micro == 2)
        x, y = batch()
        F.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 4:
        model.load_state_dict(model.state_dict())
        with torch.no_grad():
            model.eval()(x)
        model.train().reshard()

parts = [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in model.parameters()]
size = sum(p.double().square().sum() for p in parts)
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
