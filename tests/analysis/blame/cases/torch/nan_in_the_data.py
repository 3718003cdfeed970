"""A row of the data set has a missing value.

verdict=found phase=forward step=2 cause=outside twin=healthy
"""

import sys

import numpy as np
import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

table = np.random.default_rng(0).random((4, 8, 6), np.float32)
table[2, 3, 1] = np.nan if BROKEN else 0
net = nn.Linear(6, 1)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    batch = torch.tensor(table[step])  # blame
    loss = net(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
