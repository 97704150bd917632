import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
seen, maps = {}, []
net[1].register_forward_hook(lambda module, args, out: seen.update(value=out))
net[1].register_full_backward_hook(lambda module, into, out: seen.update(grad=out[0]))

for step in range(20):
    x = torch.randn(8, 1, 6, 6)
    loss = F.cross_entropy(net(x), (x.mean((1, 2, 3)) > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 2 == 0:
        net.zero_grad()
        net(x[:1]).max().backward()
        cam = (seen["grad"].mean((2, 3), keepdim=True) * seen["value"]).sum(1).relu()
        maps.append(cam.detach())

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
