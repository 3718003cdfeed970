"""Small models, and a loop that trains them."""

import sys

import torch
from torch import nn


def this_line():
    return sys._getframe(1).f_lineno


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4))


def train(model, steps=3, optimizer=None, shape=(6, 8), wrap=lambda step: step):
    """Returns each loss, then every weight and buffer."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-2)

    @wrap
    def step(x):
        output = model(x)
        loss = (output[0] if isinstance(output, tuple) else output).square().mean()
        loss.backward()
        return loss.detach()

    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(step(torch.randn(shape)))
        optimizer.step()
    return [*losses, *model.state_dict().values()]


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
