import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
flat = nn.utils.parameters_to_vector(net.parameters()).detach()
m, v = torch.zeros_like(flat), torch.zeros_like(flat)

for step in range(1, 25):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    loss.backward()
    g = torch.cat([p.grad.flatten() for p in net.parameters()])
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    flat = flat - 0.01 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    nn.utils.vector_to_parameters(flat, net.parameters())
    for p in net.parameters():
        p.grad.zero_()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
