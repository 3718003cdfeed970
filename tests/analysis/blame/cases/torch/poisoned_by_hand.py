"""Weights are spoiled between two steps, and the loss shows it in the second.

verdict=found phase=forward step=1 cause=zero_by_zero twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 3)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    loss = net(torch.randn(8, 6)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    with torch.no_grad():
        net.weight[0] *= 0 if BROKEN and step == 1 else 1
        net.weight /= net.weight.norm(dim=1, keepdim=True)  # blame
    optimizer.step()
