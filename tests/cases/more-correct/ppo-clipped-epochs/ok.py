import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
value = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
nets = nn.ModuleList([policy, value])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)

for rollout in range(5):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    dist = torch.distributions.Categorical(logits=policy(x))
    action = dist.sample()
    old, reward = dist.log_prob(action).detach(), (action == y).float()
    advantage = reward - value(x).squeeze(1).detach()
    for epoch in range(4):
        dist = torch.distributions.Categorical(logits=policy(x))
        ratio = (dist.log_prob(action) - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        loss = F.mse_loss(value(x).squeeze(1), reward) - gain - 0.01 * dist.entropy().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
