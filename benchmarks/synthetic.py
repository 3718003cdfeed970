"""Batches of a made-up training, for sizes that a real one would take hours to reach."""

from collections.abc import Iterator

import numpy as np

from tensorblame.columns import trace_wire
from tensorblame.columns.traces import Layout, Traces, blank_rows
from tensorblame.ids import stable_id
from tensorblame.v1 import events_pb2 as events

TENSORS = 1500
NODE_IDS = np.array([stable_id(number) for number in range(TENSORS)])


def traces(start: int, count: int, magnitudes: bool) -> Traces:
    """Figures as tfdbg's FULL_HEALTH gives them or, with magnitudes and inputs, as capture does."""
    chance, order = np.random.default_rng(start), np.arange(start, start + count)
    rows = blank_rows(count)
    rows["order"], rows["step"], rows["node"] = order, order // TENSORS, NODE_IDS[order % TENSORS]
    rows["time_us"] = 20 * order + chance.integers(20, size=count)
    rows[["layout", "size", "nan", "negative_inf", "positive_inf"]] = (1, 4096, 0, 0, 0)
    layouts = [Layout(), Layout("float32", (64, 64))]
    if not magnitudes:
        rows["negative"], rows["zero"] = chance.binomial(4096, 0.5, count), 0
        return Traces(rows, layouts)
    rows["min"], rows["max"] = -chance.random(count, np.float32), chance.random(count, np.float32)
    rows["input_count"] = 1
    return Traces(rows, layouts, order - 1)


def batches(
    run: str, rank: int, count: int, size: int, magnitudes: bool = True
) -> Iterator[events.Batch]:
    """One with the definitions, then `count` with `size` traces each."""
    sender = {"run": run, "writer": events.WriterInfo(id=rank + 1, rank=rank, framework="torch")}
    lines = range(1, TENSORS + 1)
    yield events.Batch(
        **sender,
        sequence=1,
        source_files=[{"path": "/job/train.py", "text": "x = layer(x)\n" * TENSORS}],
        stacks=[{"id": line, "line": line} for line in lines],
        nodes=[
            {"id": node_id, "name": f"op_{line}", "op_type": "exp", "stack_id": line}
            for line, node_id in zip(lines, NODE_IDS.tolist(), strict=True)
        ],
    )
    for number in range(count):
        columns = trace_wire.encode(traces(number * size, size, magnitudes))
        yield events.Batch(**sender, sequence=number + 2, trace_columns=columns)
