import torch
import torch.nn as nn

torch.manual_seed(0)


def preview(batch):
    pixels = batch.detach().cpu().numpy().copy()
    pixels[:] = pixels * 0.5 + 0.5
    return (pixels * 255).astype("uint8")


net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].sin()
    out = torch.tanh(net(x))
    loss = (out - y).square().mean()
    picture = preview(out)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
