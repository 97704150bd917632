import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

generator, critic = nn.Linear(4, 6), nn.Linear(6, 1)
opt_g, opt_c = torch.optim.Adam(generator.parameters(), lr=0.01), torch.optim.Adam(critic.parameters(), lr=0.01)
for step in range(16):
    fake = generator(torch.randn(16, 4))
    fixed = fake.detach()
    loss = (F.softplus(critic(fixed)) + F.softplus(-critic(torch.randn(16, 6) + 1))).mean()
    opt_c.zero_grad()
    loss.backward()
    opt_c.step()
    loss = F.softplus(-critic(fixed)).mean()
    opt_g.zero_grad()
    loss.backward()
    opt_g.step()

total = sum(p.detach().double().square().sum().item() for p in generator.parameters())
print(f"RESULT {total:.17g}")
