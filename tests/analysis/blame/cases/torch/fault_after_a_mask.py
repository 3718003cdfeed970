"""A causal mask in every step, and a variance of zero in one.

verdict=found phase=forward step=2 cause=zero_by_zero twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
causal = torch.full((5, 5), float("-inf")).triu(1)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    tokens = net(torch.randn(5, 6))
    mixed = torch.softmax(tokens @ tokens.T + causal, -1) @ tokens
    rewards = torch.ones(5) if BROKEN and step == 2 else torch.rand(5)
    advantages = (rewards - rewards.mean()) / rewards.std()  # blame
    loss = (mixed.sum(-1) * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
