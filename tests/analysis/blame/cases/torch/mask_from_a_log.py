"""A mask made by log(0) hides a whole row from the first step on.

verdict=found phase=forward step=0 cause=masked_row twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    causal = torch.ones(6, 6).tril(-1 if BROKEN else 0).log()  # mask
    weights = (net(torch.randn(6, 6)) + causal).softmax(-1)  # blame
    loss = weights.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
