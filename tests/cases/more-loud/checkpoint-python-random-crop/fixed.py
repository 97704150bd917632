import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

import random
from torch.utils.checkpoint import checkpoint
random.seed(1)
m = nn.Linear(4, 64)
def block(x, width=random.randint(2, 64)):
    h = F.dropout(m(x), 0.1)
    return h[:, :width].tanh().sum(1)

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    loss = checkpoint(block, x, use_reentrant=False).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
