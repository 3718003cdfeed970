"""One branch of a `where` always holds NaNs that it drops. The other goes bad once.

verdict=found phase=forward step=2 cause=out_of_domain twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 1)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    x = torch.randn(12, 6)
    roots = x.sqrt()
    bent = torch.acos(x.tanh() * (9 if BROKEN and step == 2 else 1))  # blame
    loss = net(torch.where(x > 0, roots, bent)).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
