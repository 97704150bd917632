import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
log_scale = nn.Parameter(torch.tensor(1.0))
opt = torch.optim.Adam([*net.parameters(), log_scale], lr=0.01)
for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    scale = log_scale.exp()
    loss = F.cross_entropy(scale * F.normalize(net(x), dim=1), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in [log_scale])
print(f"RESULT {total:.17g}")
