import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

controller, monitor = nn.Linear(2, 2), nn.Linear(2, 1)
opt, opt_monitor = torch.optim.Adam(controller.parameters(), lr=0.01), torch.optim.SGD(monitor.parameters(), lr=0.1)

for episode in range(2):
    state, costs = torch.randn(8, 2), []
    for t in range(19):
        state = 0.95 * state + 0.1 * controller(state).tanh()
        cost = state.square().sum(1, keepdim=True)
        costs.append(cost)
        loss = F.smooth_l1_loss(monitor(state.detach()), cost.detach())
        opt_monitor.zero_grad()
        loss.backward()
        opt_monitor.step()
    loss = torch.stack(costs).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in controller.parameters())
print(f"RESULT {total:.17g}")
