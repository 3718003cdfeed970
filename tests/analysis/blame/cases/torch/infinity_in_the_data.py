"""A batch holds a -inf, which a product spreads into something like a masked row.

verdict=found phase=forward step=2 cause=outside twin=healthy
"""

import sys

import numpy as np
import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    levels = np.ones((3, 6), np.float32)
    levels[0, 0] = -np.inf if BROKEN and step == 2 else 2
    x = torch.from_numpy(levels)  # blame
    loss = nn.functional.cross_entropy(x @ net.weight.abs(), torch.arange(3))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
