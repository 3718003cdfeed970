"""Both branches of a `where` hold NaNs in the first step. Its condition guards only one.

verdict=found phase=forward step=0 cause=out_of_domain twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    x = torch.randn(12, 6)
    roots = x.sqrt()
    bent = torch.acos(x.tanh() * (9 if BROKEN else 1))  # blame
    loss = net(torch.where(x > 0, roots, bent)).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
