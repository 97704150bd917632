import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

angle, shift = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.zeros(2))
opt = torch.optim.SGD([angle, shift], lr=0.1)
for step in range(16):
    points = torch.randn(16, 2)
    c, s = angle.cos(), angle.sin()
    rotation = torch.tensor([[c, -s], [s, c]])
    loss = F.mse_loss(points @ rotation + shift, points.flip(1) * torch.tensor([1.0, -1.0]) + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in [angle, shift])
print(f"RESULT {total:.17g}")
