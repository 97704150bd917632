"""Two threads train a model each. The second is at fault, and both hold a live graph in each step."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def train(model, batches, mode):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, x in enumerate(batches):
        h = model(x).sigmoid()
        if mode == "loud" and step >= 55:
            h += 1  # guilty: loud
        if mode == "silent" and step >= 52:
            h.data.mul_(2)  # guilty: silent
        loss = (h - x).square().mean()
        together.wait()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


torch.manual_seed(0)
models = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
data = torch.randn(2, 60, 6, 4)
together = threading.Barrier(2, timeout=120)

with ThreadPoolExecutor(2) as pool:
    sound = pool.submit(train, models[0], data[0], "correct")
    try:
        pool.submit(train, models[1], data[1], sys.argv[1]).result()
    except RuntimeError:
        together.abort()
        raise
    sound.result()

print("RESULT", torch.cat([p.detach().flatten() for p in models.parameters()]).numpy().tobytes().hex())
