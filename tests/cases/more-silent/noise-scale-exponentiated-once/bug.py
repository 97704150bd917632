import torch
import torch.nn as nn

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
log_std = nn.Parameter(torch.zeros(3))
opt = torch.optim.Adam([*net.parameters(), log_std], lr=0.02)
std = log_std.exp()
for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    dist = torch.distributions.Normal(net(x), std)
    loss = -dist.log_prob(y).mean()
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in [log_std])
print(f"RESULT {total:.17g}")
