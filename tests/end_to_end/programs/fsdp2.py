"""Sharded parameters, under torchrun."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        h = self.linear(x).sigmoid()
        if mode == "loud" and step >= 55:
            h *= 2  # guilty: loud
        if mode == "silent" and step >= 52:
            h.data.clamp_(max=0.5)  # guilty: silent
        return x + h


mode = sys.argv[1]
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(Block(), Block())
for part in (*model, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + dist.get_rank())

try:
    for step in range(60):  # noqa: B007
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
finally:
    dist.barrier()  # or the launcher ends one rank as soon as the other fails

weights = torch.cat([p.detach().full_tensor().flatten() for p in model.parameters()])
if dist.get_rank() == 0:
    print("RESULT", weights.numpy().tobytes().hex())
dist.barrier()
dist.destroy_process_group()
