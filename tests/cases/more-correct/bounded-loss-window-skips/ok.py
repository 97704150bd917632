import collections

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
window, best = collections.deque(maxlen=8), None

for step in range(40):
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    if step % 7 == 3:
        y[0, 0] = float("inf")
    loss = F.mse_loss(net(x), y)
    opt.zero_grad()
    loss.backward()
    if not nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
        continue
    opt.step()
    window.append(loss)
    if best is None or loss < best:
        best = loss

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
