import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

m = nn.ParameterDict({"mu": torch.zeros(4), "rho": torch.zeros(4)})
prior = torch.distributions.Normal(0.0, 3.0)
q = torch.distributions.Normal(m["mu"], F.softplus(m["rho"]))

opt = torch.optim.SGD(m.parameters(), lr=0.05)
for step in range(3):
    x = torch.randn(8, 4)
    x += 2
    loss = -q.log_prob(x).mean() - prior.log_prob(m["mu"]).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()

print(f"RESULT {sum(p.detach().pow(2).sum().item() for p in m.parameters()):.6g}")
