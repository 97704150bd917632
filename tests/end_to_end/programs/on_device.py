"""Takes a device, a mode, and any of `checkpoint`, `penalty` and `no-sync`. On a GPU, backward has its own thread."""

import os
import sys
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

device, mode, *options = sys.argv[1:]
forbids_sync = "no-sync" in options and device == "cuda"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
stem, body = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(8, 4))
model = nn.ModuleList([stem, body]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
threads = set()
body[0].weight.register_hook(lambda grad: threads.add(threading.get_ident()))


def block(x):
    h = body(x).sigmoid()
    if mode == "loud" and step >= 55:
        h += 1  # guilty: loud
    if mode == "silent" and step >= 52:
        h.data.mul_(2)  # guilty: silent
    return h


for step in range(60):
    if forbids_sync and step == 1:
        torch.cuda.set_sync_debug_mode("error")
    if forbids_sync and step == 48:
        # gradsan lifts the ban for the waits of close steps. From here on, it does not learn of the ban.
        torch.cuda.get_sync_debug_mode = lambda: 0
    x = torch.randn(6, 4, device=device, requires_grad="penalty" in options)
    h = checkpoint(block, stem(x), use_reentrant=True) if "checkpoint" in options else block(stem(x))
    scale = 0.0 if mode == "nan" and step >= 55 else 1.0
    loss = (scale * (h - x)).square().sum(1).sqrt().mean()  # guilty: nan
    if "penalty" in options:
        loss = loss + torch.autograd.grad(h.sum(), x, create_graph=True)[0].square().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

if forbids_sync:
    try:
        loss.item()
    except RuntimeError:
        print("waiting was forbidden")
    torch.cuda.set_sync_debug_mode("default")
print("backward on the", "main thread" if threads == {threading.get_ident()} else "engine's thread")
print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy().tobytes().hex())
