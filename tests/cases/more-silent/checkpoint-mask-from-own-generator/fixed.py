import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

first, second = nn.Linear(6, 16), nn.Linear(16, 3)
nets = nn.ModuleList([first, second])
opt = torch.optim.SGD(nets.parameters(), lr=0.1)


def block(x):
    h = first(x).tanh()
    keep = torch.rand(h.shape) > 0.3
    return second(h * keep / 0.7)


for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(checkpoint(block, x, use_reentrant=False), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
