"""A compiled model. Both faults overwrite what the compiled region saved."""

import sys

import torch
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 4))
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(60):
    x = torch.randn(6, 4)
    with torch._dynamo.config.patch(error_on_recompile=True):
        loss = (compiled(x) - 1).square().mean()
    if mode == "loud" and step >= 55:
        x.zero_()  # guilty: loud
    if mode == "silent" and step >= 52:
        x.data.mul_(2)  # guilty: silent
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes().hex())
