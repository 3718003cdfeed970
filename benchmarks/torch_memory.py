"""Shows the training process's memory over 20,000 steps that are traced at op level."""

import tempfile
from pathlib import Path

import psutil
import torch
from torch import nn

import tensorblame

STEPS = 20_000


def main():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        with tensorblame.trace("benchmark", db=f"sqlite:///{folder}/benchmark.db"):
            for step in range(1, STEPS + 1):
                optimizer.zero_grad()
                model(torch.randn(8, 16)).square().mean().backward()
                optimizer.step()
                if step in (1000, 4000, 12_000, STEPS):
                    print(f"step {step:6,}: {psutil.Process().memory_info().rss / 1e6:.1f} MB")
        with tensorblame.connect(db=f"sqlite:///{folder}/benchmark.db") as client:
            traces = client.runs().runs[0].traces
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"{traces:,} traces, {stored / traces:.1f} bytes each on disk")


if __name__ == "__main__":
    main()
