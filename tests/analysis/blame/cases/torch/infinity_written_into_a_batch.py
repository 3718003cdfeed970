"""The program writes an infinity on purpose, but into data.

verdict=found phase=forward step=2 cause=outside twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    x = torch.randn(3, 6)
    x[0, 0] = torch.inf if BROKEN and step == 2 else 1  # blame
    loss = nn.functional.cross_entropy(net(x), torch.arange(3))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
