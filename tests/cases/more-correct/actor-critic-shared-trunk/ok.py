import torch
import torch.nn as nn

torch.manual_seed(0)

trunk = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))
actor, critic = nn.Linear(8, 3), nn.Linear(8, 1)
nets = nn.ModuleList([trunk, actor, critic])
opt = torch.optim.RMSprop(nets.parameters(), lr=0.003)

for step in range(20):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    h = trunk(x)
    dist = torch.distributions.Categorical(logits=actor(h))
    action = dist.sample()
    advantage = (action == y).float() - critic(h).squeeze(1)
    opt.zero_grad()
    (-dist.log_prob(action) * advantage.detach()).mean().backward(retain_graph=True)
    advantage.square().mean().backward()
    nn.utils.clip_grad_norm_(nets.parameters(), 0.5)
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
