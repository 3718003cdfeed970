"""`where` keeps the log of zero out of the loss, but not out of the gradient.

verdict=found phase=backward step=0 cause=infinite_slope twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    rates = (net(torch.randn(8, 6)) * torch.eye(8, 6)).square() + (0 if BROKEN else 1e-6)
    logs = torch.log(rates)  # blame
    loss = torch.where(rates > 1e-3, logs, 0).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
