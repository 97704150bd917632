import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
decoder, head = nn.Linear(4, 6), nn.Linear(4, 3)
nets = nn.ModuleList([encoder, head])

for stage, parts in [("pretrain", [encoder, decoder]), ("probe", [head]), ("tune", [encoder, head])]:
    opt = torch.optim.Adam([p for part in parts for p in part.parameters()], lr=0.01)
    for step in range(12):
        x = torch.randn(16, 6)
        y = x[:, :3].argmax(1)
        z = encoder(x)
        if stage == "pretrain":
            loss = F.mse_loss(decoder(z), x)
        else:
            loss = F.cross_entropy(head(z.detach() if stage == "probe" else z), y)
        opt.zero_grad()
        loss.backward()
        opt.step()

total = sum(p.detach().double().square().sum().item() for p in nets.parameters())
print(f"RESULT {total:.17g}")
