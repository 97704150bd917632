import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(net.parameters(), lr=0.01)


def error(weights, phase):
    x = torch.randn(10, 1)
    return F.mse_loss(torch.func.functional_call(net, weights, (x,)), (x + phase).sin())


for step in range(10):
    opt.zero_grad()
    for phase in torch.rand(2):
        fast = dict(net.named_parameters())
        for inner in range(3):
            grads = torch.autograd.grad(error(fast, phase), list(fast.values()), create_graph=True)
            fast = {name: w - 0.05 * g for (name, w), g in zip(fast.items(), grads)}
        error(fast, phase).backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
