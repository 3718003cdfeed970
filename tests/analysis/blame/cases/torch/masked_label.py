"""A label names a class that the logits mask out.

verdict=found phase=forward step=2 cause=mask_leak twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 4)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    logits = net(torch.randn(3, 6))
    logits = logits.masked_fill(torch.arange(4) == 3, float("-inf"))  # mask
    labels = torch.tensor([0, 1, 3 if BROKEN and step == 2 else 2])
    loss = nn.functional.cross_entropy(logits, labels)  # blame
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
