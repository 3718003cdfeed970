"""The logsumexp of a fully masked row is left out of the loss, and breaks backward.

verdict=found phase=backward step=2 cause=masked_row twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    hidden = torch.ones(6, 6).tril(-1 if BROKEN and step == 2 else 0) == 0
    bias = torch.zeros(6, 6).masked_fill(hidden, -torch.inf)  # mask
    partition = (net(torch.randn(6, 6)) + bias).logsumexp(-1)  # blame
    loss = partition[1:].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
