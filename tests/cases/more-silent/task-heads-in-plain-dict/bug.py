import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(6, 8)
        self.heads = {name: nn.Linear(8, 3) for name in ("a", "b")}

    def forward(self, x, task):
        return self.heads[task](self.trunk(x).relu())


net = Net()
opt = torch.optim.Adam(net.parameters(), lr=0.01)
for step in range(24):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x, "ab"[step % 2]), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
