"""DistributedDataParallel, under torchrun."""

import sys

import torch
import torch.distributed as dist
from torch import nn

mode = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)

try:
    for step in range(60):
        x = torch.randn(6, 4)
        h = model(x).sigmoid()
        if mode == "loud" and step >= 55:
            h += 1  # guilty: loud
        if mode == "silent":
            dist.all_reduce(h.detach())  # guilty: silent
        optimizer.zero_grad()
        (h - x).square().mean().backward()
        optimizer.step()
finally:
    dist.barrier()  # or the launcher ends one rank as soon as the other fails

if rank == 0:
    print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes().hex())
dist.destroy_process_group()
