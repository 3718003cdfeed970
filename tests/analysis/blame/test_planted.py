"""A fault at a random place in a random model, among harmless masks."""

import random
import runpy

import pytest

import tensorblame
from tensorblame.v1 import blame_pb2 as api

SOUND = [
    "h = layer(h).tanh()",
    "h = h + layer(h).sigmoid()",
    "h = torch.nn.functional.layer_norm(h, (6,))",
    "h = torch.cat([h[:, 3:], h[:, :3]], 1)",
    "h = h.T.contiguous().T * 0.9",
    "h = h.clone(); h[:, 0] *= 0.5",
    "h = torch.nn.functional.dropout(h, 0.1) + 0.1",
]
HARMLESS = [
    "h = (h @ h.T).masked_fill(future, -torch.inf).softmax(-1) @ h",
    "h = (h @ h.T + bias).softmax(-1) @ h",
    "h = h + torch.where(x > 0, x.log(), 0.0)",
    "h = h + torch.nan_to_num(x / (x > 0), 0.0, 0.0, 0.0)",
    "h = h - h.masked_fill(future, torch.inf).amin(-1, keepdim=True)",
]
# Each is sound while `on` is 0.
FAULTS = [
    "h = h + (h.square() + 1 - 99 * on).log()",
    "h = h / torch.tensor(1.0 - on)",
    "h = h + (h.abs() * (1 - on) + 1 - on).sqrt()",
    "h = h + (h.tanh() + 200 * on).exp()",
    "h = h.clone(); h[:, 1].div_(1 - on)",
    "h = h + (h.tanh() * 0.9 + 3 * on).asin()",
]
START = """\
import torch
torch.manual_seed({seed})
layer = torch.nn.Linear(6, 6)
future = torch.ones(6, 6, dtype=torch.bool).triu(1)
bias = torch.zeros(6, 6).masked_fill(future, -torch.inf)
optimizer = torch.optim.{optimizer}(layer.parameters(), lr=1e-3)
for step in range(4):
    on, x = int(step == {step}), torch.randn(6, 6)
    h = layer(x)"""
END = ["optimizer.zero_grad()", "(h * x).mean().backward()", "optimizer.step()"]


@pytest.mark.parametrize("seed", range(25))
def test_why_finds_the_planted_line(seed, tmp_path, shared_server, shared_client):
    draw = random.Random(seed)
    body = draw.choices(SOUND, k=draw.randint(2, 6)) + draw.choices(HARMLESS, k=draw.randint(1, 4))
    draw.shuffle(body)
    place, step = draw.randint(0, len(body)), draw.randrange(4)
    body.insert(place, draw.choice(FAULTS))
    start = START.format(seed=seed, step=step, optimizer=draw.choice(["SGD", "Adam"])).splitlines()
    script = tmp_path / "planted.py"
    script.write_text("\n".join([*start, *(f"    {line}" for line in body + END)]))

    with tensorblame.trace(f"planted {seed}", server=shared_server, framework="torch"):
        runpy.run_path(str(script))
    reply = shared_client.why(run=f"planted {seed}")
    found = (reply.verdict, reply.origin.line, reply.origin.step)
    assert found == (api.VERDICT_FOUND, len(start) + place + 1, step), script.read_text()
