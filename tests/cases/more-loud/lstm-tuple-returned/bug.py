import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(4, 6), nn.Linear(6, 1)
    def forward(self, x, state):
        y, state = self.rnn(x, state)
        return self.out(y), state
m = Net()
state = (torch.zeros(1, 6), torch.zeros(1, 6))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    y, state = m(x, state)
    loss = y.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
