import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 1))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
for step in range(8):
    x = torch.rand(8, 1, 6, 6)
    loss = F.mse_loss(net(x), x.mean((2, 3)))
    opt.zero_grad()
    loss.backward()
    opt.step()


def gram(picture):
    features = net[:2](picture).flatten(2)
    return features @ features.mT


style, image = gram(x[:1]).detach(), x[1:2].clone().requires_grad_()
opt = torch.optim.Adam([image], lr=0.02)
for step in range(24):
    loss = F.mse_loss(gram(image), style) + 0.1 * F.mse_loss(image, x[1:2])
    opt.zero_grad()
    loss.backward()
    opt.step()
    image.data.clamp_(0, 1)

total = sum(p.detach().double().square().sum().item() for p in [image])
print(f"RESULT {total:.17g}")
