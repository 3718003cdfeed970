"""The root of a variance of zero is finite. Its slope is not.

verdict=found phase=backward step=1 cause=infinite_slope twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 3)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    x = torch.zeros(8, 6) if BROKEN and step == 1 else torch.randn(8, 6)
    variance = (net(x) - net.bias).square().mean(0)
    spread = variance**0.5  # blame
    loss = (1 - spread).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
