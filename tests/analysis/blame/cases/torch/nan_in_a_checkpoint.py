"""Loaded weights hold a NaN.

verdict=found phase=forward step=0 cause=outside twin=healthy
"""

import sys

import numpy as np
import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

saved = np.ones((1, 6), np.float32)
saved[0, 4] = np.nan if BROKEN else 1
net = nn.Linear(6, 1, bias=False)
net.load_state_dict({"weight": torch.from_numpy(saved)})  # blame
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    loss = net(torch.randn(8, 6)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
