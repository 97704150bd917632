import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

router = nn.Linear(6, 12)
experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(12))
nets = nn.ModuleList([router, experts])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)

for step in range(20):
    x = torch.randn(4, 6) + 1
    probs = router(x).softmax(1)
    gate, chosen = probs.topk(2)
    out = torch.zeros(4, 3)
    for i, expert in enumerate(experts):
        row, slot = torch.where(chosen == i)
        if len(row):
            out.index_add_(0, row, expert(x[row]) * gate[row, slot, None])
    load = F.one_hot(chosen, 12).float().mean((0, 1))
    loss = F.mse_loss(out, x[:, :3]) + 0.01 * (load * probs.mean(0)).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
