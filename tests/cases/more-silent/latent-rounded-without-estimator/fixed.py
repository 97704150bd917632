import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

encoder, decoder = nn.Linear(6, 4), nn.Linear(4, 6)
nets = nn.ModuleList([encoder, decoder])
opt = torch.optim.Adam(nets.parameters(), lr=0.01)
for step in range(16):
    x = torch.randn(16, 6)
    z = 3 * encoder(x)
    z = z + (z.round() - z).detach()
    loss = F.mse_loss(decoder(z), x)
    opt.zero_grad()
    loss.backward()
    opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
