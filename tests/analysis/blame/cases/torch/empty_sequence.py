"""One sequence is all padding. It is left out of the loss, and poisons the gradients.

verdict=found phase=forward step=2 cause=masked_row twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    lengths = torch.tensor([4, 2, 0 if BROKEN and step == 2 else 1])
    padding = torch.arange(4) >= lengths[:, None]
    x = net(torch.randn(3, 4, 6))
    scores = (x @ x.mT).masked_fill(padding[:, None], float("-inf"))  # mask
    weights = torch.softmax(scores, -1)  # blame
    loss = (weights @ x)[:2].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
