import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
decoder = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 6))
book = nn.Embedding(8, 4)
nets = nn.ModuleList([encoder, decoder, book])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)
counts, sums = torch.ones(8), book.weight.data.clone()

for step in range(20):
    x = torch.randn(16, 6)
    z = encoder(x)
    code = torch.cdist(z, book.weight).argmin(1)
    q, hot = book(code), F.one_hot(code, 8).float()
    counts.lerp_(hot.sum(0), 0.1)
    sums.lerp_(hot.T @ z.detach(), 0.1)
    book.weight.data.copy_(sums / counts[:, None])
    loss = F.mse_loss(decoder(z + (q - z).detach()), x) + 0.25 * F.mse_loss(z, q.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
