"""Autocast with a GradScaler, whose scale grows so fast that gradients overflow in both tiers."""

import sys

import torch
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
updates, skipped = 0, []

while updates < 60:
    x = torch.randn(6, 4)
    with torch.autocast("cpu", dtype=torch.float16):
        h = model(x).sigmoid()
        if mode == "loud" and updates >= 55:
            h += 1  # guilty: loud
        if mode == "silent" and updates >= 52:
            h.data.mul_(2)  # guilty: silent
        loss = nn.functional.mse_loss(h, x)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scale = scaler.get_scale()
    scaler.update()
    if scaler.get_scale() < scale:
        skipped.append(updates)
    else:
        updates += 1

assert min(skipped) < 48 < max(skipped), skipped
print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes().hex())
