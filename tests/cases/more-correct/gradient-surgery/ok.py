import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
params = list(net.parameters())

for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    out, grads = net(x), []
    for loss in (F.cross_entropy(out, y), F.mse_loss(out, -x[:, :3])):
        opt.zero_grad()
        loss.backward(retain_graph=True)
        grads.append(torch.cat([p.grad.flatten() for p in params]))
    a, b = grads
    conflict = a.dot(b).clamp(max=0)
    merged = a + b - conflict * (a / a.dot(a) + b / b.dot(b))
    for p, g in zip(params, merged.split([p.numel() for p in params])):
        p.grad = g.view_as(p)
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
