"""The learning rate is far too high, and the values grow until the loss overflows.

verdict=found phase=forward cause=overflow twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 1)
x = torch.randn(32, 6)
optimizer = torch.optim.SGD(net.parameters(), lr=20 if BROKEN else 0.1)

for _ in range(30):
    error = net(x) - 1
    loss = (error * error).mean()  # blame
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
