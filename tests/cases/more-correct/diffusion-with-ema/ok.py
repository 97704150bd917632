import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(13, 16), nn.Tanh(), nn.Linear(16, 6))
ema = copy.deepcopy(net)
opt = torch.optim.Adam(net.parameters(), lr=0.01)
alpha = (1 - torch.linspace(0.01, 0.3, 20)).cumprod(0)

for step in range(24):
    clean, noise = torch.randn(16, 6).sign(), torch.randn(16, 6)
    t = torch.randint(20, (16, 1))
    noisy = alpha[t].sqrt() * clean + (1 - alpha[t]).sqrt() * noise
    guess = torch.zeros_like(clean)
    if step % 2:
        guess = net(torch.cat([noisy, guess, t / 20], 1)).detach()
    loss = F.mse_loss(net(torch.cat([noisy, guess, t / 20], 1)), noise)
    opt.zero_grad()
    loss.backward()
    opt.step()
    for slow, fast in zip(ema.parameters(), net.parameters()):
        slow.data.lerp_(fast.data, 0.1)

total = sum(p.detach().double().square().sum().item() for p in ema.parameters())
print(f"RESULT {total:.17g}")
