"""GradScaler skips the first steps. Later an activation overflows fp16.

verdict=found phase=forward step=8 cause=fp16_overflow twin=harmless
"""

import sys

import torch
from torch import nn

BROKEN = "healthy" not in sys.argv
torch.manual_seed(1)

net = nn.Linear(6, 6)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)

for step in range(10):
    with torch.autocast("cpu", dtype=torch.float16):
        hidden = net(torch.randn(4, 6) * (2000 if BROKEN and step == 8 else 1))
        energy = hidden * hidden  # blame
        loss = energy.float().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
