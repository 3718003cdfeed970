"""A mask is made by multiplying by -inf, which turns its zeros into NaN.

verdict=found phase=forward step=0 cause=mask_leak twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    ones = torch.ones(6, 6)
    causal = ones.triu(1) * -torch.inf if BROKEN else (ones * -torch.inf).triu(1)  # blame
    loss = (net(torch.randn(6, 6)) + causal).softmax(-1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
