import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

inject, cell, head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
nets = nn.ModuleList([inject, cell, head])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)


def equilibrium(u):
    z = torch.zeros_like(u)
    with torch.no_grad():
        for _ in range(10):
            z = torch.tanh(0.5 * cell(z) + u)
    z = torch.tanh(0.5 * cell(z) + u)
    z0 = z.detach().clone().requires_grad_()
    f0 = torch.tanh(0.5 * cell(z0) + u)

    def implicit(grad):
        g = grad
        for _ in range(8):
            g = torch.autograd.grad(f0, z0, g, retain_graph=True)[0] + grad
        return g

    z.register_hook(implicit)
    return z


for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(head(equilibrium(inject(x))), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
