"""Two real processes over gloo."""

import pytest

from tests.support.processes import torchrun, write_script

JOB = """
import json, sys
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
import tensorblame

dist.init_process_group("gloo")
rank = dist.get_rank()


def train(guard, collective=False):
    # Rank 1's loss is NaN in the first step, but not its gradients. Rank 0 sees nothing wrong.
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x, offset):
        loss = model(x).square().mean() + offset.log()
        if collective:
            dist.all_reduce(torch.ones(1))
        loss.backward()

    step = guard(step, model)
    for number in range(3):
        optimizer.zero_grad()
        step(torch.randn(8, 4), torch.tensor(-1.0 if (number, rank) == (0, 1) else 1.0))
        optimizer.step()
    return [value.tolist() for value in model.state_dict().values()]


expected = train(lambda step, model: step)
with tensorblame.trace("ddp"):
    assert train(lambda step, model: step) == expected
with tensorblame.trace("ddp guarded") as tracer:
    assert train(tracer.guard) == expected
with tensorblame.trace("ddp collective") as tracer:
    assert train(tracer.guard, collective=True) == expected
with tensorblame.trace("dtensor"):
    whole = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert whole.log().full_tensor().tolist() == torch.arange(4.0).log().tolist()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module", autouse=True)
def _job(store, tmp_path_factory):
    torchrun(write_script(tmp_path_factory.mktemp("ddp") / "job.py", JOB), env=store.env)


def test_all_reduce_is_an_unmeasured_edge_with_many_producers(store):
    run = store.load("ddp")
    assert [writer.rank for writer in run.writers] == [0, 1]
    ours, theirs = run.of("c10d.allreduce_", step=2)
    assert ours.node == theirs.node
    assert ours.health == 0
    assert [each.op_type for each in ours.inputs] == ["mul"] * 4
    gradient = run.one(name="Sequential.0.bias/gradient", step=2, rank=ours.rank)
    assert gradient.inputs[0].inputs[0].inputs == [ours]
    assert not run.has_gap("failed")


def test_one_rank_replays_alone(store):
    assert [(t.rank, t.step, t.nan) for t in store.load("ddp guarded").of("log")] == [(1, 0, 1)]


def test_a_replay_stops_before_a_collective(store):
    run = store.load("ddp collective")
    assert run.has_gap("A replay stopped at c10d.allreduce_")
    assert [trace.rank for trace in run.of("loss", is_bad=True)] == [1]


def test_a_dtensor_has_the_figures_of_its_shard(store):
    shards = [t for t in store.load("dtensor").of("log") if t.shape == (2,)]
    assert sorted((t.rank, t.negative_inf) for t in shards) == [(0, 1), (1, 0)]
