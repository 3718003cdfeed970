"""Each target briefly, and the faults that have been found in these parsers."""

import json
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorblame.columns import trace_wire
from tensorblame.columns.codec import UNKNOWN
from tensorblame.tfdbg.tensors import to_array
from tensorblame.tfdbg.v1 import debugger_pb2 as debugger
from tensorblame.tfdbg.v1.programs import Programs
from tensorblame.tfdbg.v1.stream import Stream
from tensorblame.tfdbg.v2.tensor_pb2 import Tensor
from tensorblame.v1 import events_pb2 as events
from tests.support.processes import python

HERE = Path(__file__).parent
RUNS = 200


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14),
    reason="atheris has no build for this platform",
)
@pytest.mark.parametrize("target", sorted(path.stem for path in HERE.glob("targets/*.py")))
def test_a_short_seeded_run(target, tmp_path):
    # Long inputs from the start, since so few runs would not grow any.
    for seed in range(RUNS // 2):
        (tmp_path / str(seed)).write_bytes(np.random.default_rng(seed).bytes(500))
    flags = ("-seed=1", f"-atheris_runs={RUNS}", f"-artifact_prefix={tmp_path}/")
    done = python(
        "-m",
        "tests.fuzz",
        target,
        tmp_path,
        *flags,
        cwd=HERE.parents[1],
        env={"PYTHONHASHSEED": "0"},
    )
    assert f"Done {RUNS} in" in done.stderr


def streamed(key, tensor, path="run"):
    """The one batch that a v1 stream of one tensor becomes."""
    batches = []
    sent = [
        debugger.Event(log={"message": json.dumps({"grpc_path": path})}),
        debugger.Event(summary={"values": [{"key": key, "tensor": tensor}]}),
    ]
    list(Stream(Programs(batches.append), "host").replies(sent))
    (batch,) = batches
    return batch


def test_a_lone_surrogate_in_a_streams_path():
    assert streamed("a:0:DebugIdentity", {}, path="/run\ud800").run == r"run\ud800"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("sent", "count"), [(3, 3), (np.inf, UNKNOWN)])
def test_a_nan_count_in_half_precision(sent, count):
    tensor = {"dtype": 19, "shape": {"dims": [{"size": 1}]}, "content": np.float16(sent).tobytes()}
    traces = trace_wire.in_batch(streamed("a:0:DebugNanCount", tensor))
    assert traces.rows["nan"].tolist() == [count]


def test_a_stray_string_does_not_stand_for_millions_of_zeros():
    tensor = {"dtype": 4, "shape": {"dims": [{"size": 2**28}]}, "strings": [b""]}
    traces = trace_wire.in_batch(streamed("a:0:DebugIdentity", tensor))
    assert traces.rows["health"].tolist() == [events.HEALTH_UNSPECIFIED]


def test_a_few_bytes_of_a_dump_do_not_become_a_huge_array():
    assert to_array(Tensor(dtype=4, shape={"dims": [{"size": 2**28}]})) is None
