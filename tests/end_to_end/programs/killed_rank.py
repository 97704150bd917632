"""Rank 1 alone is at fault, and is killed in step 55 with no chance to tidy up."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

mode = sys.argv[1]
dist.init_process_group("gloo")
is_faulty = dist.get_rank() == 1
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(60):
    h = model(torch.randn(6, 4)).sigmoid()
    if is_faulty and mode == "loud" and step == 55:
        h += 1  # guilty: loud
    if is_faulty and mode == "silent" and step >= 52:
        h.data.mul_(2)  # guilty: silent
    optimizer.zero_grad()
    try:
        h.mean().backward()
    finally:
        if is_faulty and step == 55:
            os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
