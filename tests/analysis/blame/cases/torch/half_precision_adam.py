"""Adam's epsilon is zero in fp16, so the optimizer divides by zero.

verdict=found phase=optimizer step=0 cause=zero_by_zero twin=healthy
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Embedding(8, 4, dtype=torch.float16 if BROKEN else torch.float32)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(4):
    loss = net(torch.tensor([step])).float().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # blame
