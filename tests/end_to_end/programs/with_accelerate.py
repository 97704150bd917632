"""A recurrent model, under `accelerate launch`."""

import sys

import torch
from accelerate import Accelerator
from torch import nn

mode = sys.argv[1]
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
loader = torch.utils.data.DataLoader(torch.randn(60 * 6 * accelerator.num_processes, 4), batch_size=6)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)
state, total = torch.zeros(6, 4), 0.0

try:
    for step, x in enumerate(loader):
        h = model(x + state)
        loss = (h - x).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        # Step 55 is the first to go back through it.
        state = h if mode == "loud" and step >= 54 else h.detach()  # guilty: loud
        total += loss if mode == "silent" else loss.item()  # guilty: silent
finally:
    accelerator.wait_for_everyone()  # or the launcher ends one rank as soon as the other fails

accelerator.print("RESULT", torch.cat([p.detach().flatten() for p in model.parameters()]).numpy().tobytes().hex())
accelerator.end_training()
