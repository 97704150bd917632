import torch
import torch.nn as nn

torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
opt = torch.optim.Adam(policy.parameters(), lr=0.01)
saved, rewards = [], []

for episode in range(10):
    position = 0.0
    for t in range(15):
        dist = torch.distributions.Categorical(policy(torch.tensor([position, t / 15])).softmax(0))
        action = dist.sample()
        saved.append(dist.log_prob(action))
        position += 0.2 * action.item() - 0.1
        rewards.append(-abs(position - 1))
    returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    loss = -(torch.stack(saved) * (returns - returns.mean())).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
    del saved[:], rewards[:]

total = sum(p.detach().double().square().sum().item() for p in policy.parameters())
print(f"RESULT {total:.17g}")
