import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.count = inner, 0
        self.slow = {p: p.data.clone() for group in inner.param_groups for p in group["params"]}

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 4 == 0:
            for p, slow in self.slow.items():
                p.data.copy_(slow.lerp_(p.data, 0.5))


net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = Lookahead(torch.optim.Adam(net.parameters(), lr=0.01))
for step in range(20):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
