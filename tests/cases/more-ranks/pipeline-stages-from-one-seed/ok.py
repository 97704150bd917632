import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = torch.Generator().manual_seed(100 + rank)


def batch():
    x = torch.randn(8, 6, generator=data)
    return x, x[:, :2].tanh()


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(8):
    optimizer.zero_grad()
    passed = torch.empty(8, 6)
    if rank == 0:
        out = model(batch()[0])
        dist.send(out.detach(), 1)
        dist.recv(passed, 1)
        out.backward(passed)
    else:
        dist.recv(passed, 0)
        model(passed.requires_grad_())[:, 0].square().mean().backward()
        dist.send(passed.grad, 0)
    optimizer.step()

size = sum(p.detach().double().square().sum() for p in model.parameters())
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
