"""An exponential overflows, and the NaN comes three ops later.

verdict=found phase=forward step=3 cause=overflow twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 2)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    log_variance = net(torch.randn(8, 6)) + (200 if BROKEN and step == 3 else 0)
    variance = log_variance.exp()  # blame
    scaled = 0.5 * variance
    pooled = scaled.mean(0)
    loss = (scaled - pooled).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
