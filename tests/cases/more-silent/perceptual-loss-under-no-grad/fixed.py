import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
features = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8)).requires_grad_(False)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(16):
    x = torch.randn(16, 6)
    out = net(x + 0.1 * torch.randn_like(x))
    perceptual = F.mse_loss(features(out), features(x))
    loss = F.l1_loss(out, x) + 0.5 * perceptual
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
