"""A mask from outside is multiplied by zero in the first step.

verdict=found phase=forward step=0 cause=mask_leak twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
padding = torch.tensor([0.0] * 5 + [-torch.inf])  # mask
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for _ in range(4):
    scores = net(torch.randn(6)) + padding
    kept = scores * (padding == 0) if BROKEN else scores.where(padding == 0, 0)  # blame
    loss = kept.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
