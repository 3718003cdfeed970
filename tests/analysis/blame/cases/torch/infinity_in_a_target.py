"""A target holds a -inf among zeros, as a mask would.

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
    target = torch.tensor([0.0] * 5 + [-torch.inf if BROKEN and step == 2 else 0])  # blame
    loss = nn.functional.mse_loss(net(torch.randn(6)), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
