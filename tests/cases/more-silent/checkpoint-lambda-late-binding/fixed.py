import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
opt = torch.optim.SGD(layers.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(16, 6)
    h = x.clone().requires_grad_()
    for layer in layers:
        h = checkpoint(lambda t, layer=layer: layer(t).tanh(), h, use_reentrant=True)
    loss = F.mse_loss(h, x.sin())
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in layers.parameters())
print(f"RESULT {total:.17g}")
