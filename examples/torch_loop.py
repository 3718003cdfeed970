"""A plain PyTorch loop: every op is traced in the first half, and only the vitals in the second."""

import torch
from torch import nn

import tensorblame

model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def step(x: torch.Tensor) -> torch.Tensor:
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    return loss


with tensorblame.trace(run="sine") as tracer:
    for number in range(100):
        if number == 50:
            step = tracer.guard(step, model)
        optimizer.zero_grad()
        loss = step(3 * torch.randn(64, 1))
        optimizer.step()

print(f"loss {loss:.4f}")
