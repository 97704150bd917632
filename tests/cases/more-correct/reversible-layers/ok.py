import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, blocks):
        a, b = x.chunk(2, 1)
        for block in blocks:
            a, b = b, a + block(b)
        ctx.state, ctx.blocks = (a, b), blocks
        return torch.cat([a, b], 1)

    @staticmethod
    def backward(ctx, grad):
        (a, b), (da, db) = ctx.state, grad.chunk(2, 1)
        for block in reversed(ctx.blocks):
            with torch.enable_grad():
                leaf = a.detach().requires_grad_()
                out = block(leaf)
                out.backward(db)
            a, b, da, db = b - out, a, db, da + leaf.grad
        return torch.cat([da, db], 1), None


blocks = [nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)) for _ in range(3)]
stem, head = nn.Linear(6, 8), nn.Linear(8, 3)
nets = nn.ModuleList([stem, head, *blocks])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)
for step in range(12):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    loss = F.cross_entropy(head(Reversible.apply(stem(x), blocks)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
