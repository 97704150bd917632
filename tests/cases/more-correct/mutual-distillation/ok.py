import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

first = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
second = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt1, opt2 = torch.optim.Adam(first.parameters(), lr=0.01), torch.optim.Adam(second.parameters(), lr=0.01)


def distil(own, peer, y):
    soft = F.kl_div((own / 2).log_softmax(1), (peer.detach() / 2).softmax(1), reduction="batchmean")
    return F.cross_entropy(own, y) + 4 * soft


for step in range(16):
    x = torch.randn(16, 6)
    y = x[:, :3].argmax(1)
    a, b = first(x), second(x)
    loss = distil(a, b, y)
    opt1.zero_grad()
    loss.backward()
    opt1.step()
    loss = distil(b, a, y)
    opt2.zero_grad()
    loss.backward()
    opt2.step()

total = sum(p.detach().double().square().sum().item() for p in first.parameters())
print(f"RESULT {total:.17g}")
