import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
target = copy.deepcopy(critic)
log_alpha = torch.zeros(1, requires_grad=True)
opt_a, opt_c = torch.optim.Adam(actor.parameters(), lr=0.01), torch.optim.Adam(critic.parameters(), lr=0.01)
opt_t = torch.optim.Adam([log_alpha], lr=0.01)


def act(state):
    mean, log_std = actor(state).chunk(2, 1)
    dist = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    u = dist.rsample()
    return torch.cat([state, u.tanh()], 1), dist.log_prob(u) - (1 - u.tanh() ** 2 + 1e-6).log()


for step in range(12):
    s, a, s2 = torch.randn(16, 4), torch.rand(16, 1), torch.randn(16, 4)
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        pair, logp = act(s2)
        goal = -a.square() + 0.9 * (target(pair) - alpha * logp)
    loss = F.mse_loss(critic(torch.cat([s, a], 1)), goal)
    opt_c.zero_grad()
    loss.backward()
    opt_c.step()
    pair, logp = act(s)
    loss = (alpha * logp - critic(pair)).mean()
    opt_a.zero_grad()
    loss.backward()
    opt_a.step()
    loss = -(log_alpha * (logp - 1).detach()).mean()
    opt_t.zero_grad()
    loss.backward()
    opt_t.step()
    for slow, fast in zip(target.parameters(), critic.parameters()):
        slow.data.copy_(0.95 * slow.data + 0.05 * fast.data)

total = sum(p.detach().double().square().sum().item() for p in actor.parameters())
print(f"RESULT {total:.17g}")
