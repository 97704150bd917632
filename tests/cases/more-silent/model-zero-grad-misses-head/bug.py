import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

backbone = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))
head = nn.Linear(8, 3)
opt = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.05)
for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    backbone.zero_grad()
    F.cross_entropy(head(backbone(x)), y).backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in head.parameters())
print(f"RESULT {total:.17g}")
