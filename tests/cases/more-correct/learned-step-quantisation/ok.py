import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class QuantLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.scale = nn.Parameter(torch.ones(()))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.scale.data.copy_(self.weight.abs().mean() / 2)
            self.ready = True
        w = (self.weight / self.scale).clamp(-8, 7)
        return F.linear(x, ((w.round() - w).detach() + w) * self.scale, self.bias)


net = nn.Sequential(QuantLinear(6, 12), nn.ReLU(), QuantLinear(12, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.002)
for step in range(20):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in net.parameters())
print(f"RESULT {total:.17g}")
