import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    truth, logits = (y > 0).float(), net(x)
    mask = logits.sigmoid()
    dice = 1 - 2 * (mask * truth).sum() / (mask.sum() + truth.sum())
    loss = F.binary_cross_entropy_with_logits(logits, truth) + dice
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
