import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

cell = nn.Linear(3, 3)
opt = torch.optim.SGD(cell.parameters(), lr=0.1)
for step in range(12):
    state, loss = torch.zeros(8, 3), 0
    for x in torch.randn(4, 8, 3):
        new = torch.tanh(cell(state) + x)
        loss = loss + F.mse_loss(new, x)
        state.data.copy_(new.data)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in cell.parameters())
print(f"RESULT {total:.17g}")
