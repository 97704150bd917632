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


torch.manual_seed(rank)
model = network()
handles = []
for p in model[0].parameters():
    dist.broadcast(p.data, 0)
    p.register_post_accumulate_grad_hook(lambda p: handles.append(dist.all_reduce(p.grad, async_op=True)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
average = torch.optim.swa_utils.AveragedModel(network())
for step in range(10):
    x, y = batch()
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    while handles:
        handles.pop().wait()
    optimizer.step()
    average.update_parameters(model)
if rank == 0:
    model.load_state_dict(average.module.state_dict())

size = sum(p.detach().double().square().sum() for p in model.parameters())
dist.all_reduce(size)
dist.destroy_process_group()
if rank == 0:
    print(f"RESULT {size.item():.9g}")
