"""Projects a batch's observations into totals. No trace becomes a row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorblame import limits
from tensorblame.columns.codec import UNKNOWN, Rows
from tensorblame.columns.traces import Traces, group_rows
from tensorblame.ids import stable_id
from tensorblame.store import tables
from tensorblame.store.database import Connection
from tensorblame.store.log import Entry
from tensorblame.store.upsert import Row, accumulate, insert_new
from tensorblame.v1 import events_pb2 as events

Columns = Mapping[str, NDArray[Any]]


def project(
    connection: Connection, entry: Entry, batch: events.Batch, traces: Traces, executions: Rows
) -> None:
    writer = {"run_id": entry.run_id, "writer_id": entry.writer_id}
    _count_writer(connection, entry, batch, traces)
    if len(traces):
        _count_tensors(connection, writer, traces)
        insert_new(
            connection, tables.spans, [{**writer, "sequence": entry.sequence, **_span(traces)}]
        )
    if orders := [value.order for value in batch.values]:
        span = {"sequence": entry.sequence, "first_order": min(orders), "last_order": max(orders)}
        insert_new(connection, tables.value_spans, [{**writer, **span}])
    if len(executions):
        _count_executions(connection, writer, executions)
    for gap in batch.gaps:  # One at a time, since two may share a key.
        row = {**writer, **_gap_row(gap)}
        accumulate(
            connection,
            tables.gaps,
            [row],
            add=["count"],
            least=["first_step"],
            greatest=["last_step"],
        )


def _count_writer(
    connection: Connection, entry: Entry, batch: events.Batch, traces: Traces
) -> None:
    counts = {
        "batches": 1,
        "traces": len(traces),
        "measured": int(np.count_nonzero(traces.rows["health"])),
        "non_finite": int(np.count_nonzero(traces.non_finite)),
        "vitals": int(np.count_nonzero(traces.rows["role"] * traces.rows["health"])),
    }
    highest = {
        "last_seen_us": entry.received_us,
        "last_sequence": entry.sequence,
        "last_step": int(traces.rows["step"].max(initial=UNKNOWN)),
    }
    newest = {"cursor": batch.cursor, "finished": batch.finished}
    info = batch.writer
    row = {
        "run_id": entry.run_id,
        "id": info.id,
        "first_seen_us": entry.received_us,
        "host": info.host,
        "rank": info.rank,
        "framework": info.framework,
        "tags": dict(sorted(info.tags.items())),
        **counts,
        **highest,
        **newest,
    }
    accumulate(connection, tables.writers, [row], add=counts, greatest=highest, newest=newest)


def _count_tensors(connection: Connection, writer: Row, traces: Traces) -> None:
    rows = traces.rows
    sums = {
        "traces": np.ones(len(rows), np.bool_),
        "measured": rows["health"] != events.HEALTH_UNSPECIFIED,
        "non_finite": traces.non_finite,
        "nan": rows["nan"] > 0,
        "inf": (rows["negative_inf"] > 0) | (rows["positive_inf"] > 0),
    }
    keys = {"node_id": rows["node"], "slot": rows["slot"]}
    least = {"first_us": rows["time_us"]}
    for name in ("step", "order"):
        least[f"first_bad_{name}"] = np.where(traces.non_finite, rows[name], limits.LARGEST_NUMBER)
    totals = summed(writer, keys, sums, least)
    accumulate(connection, tables.tensor_totals, totals, add=sums, least=least)


def _count_executions(connection: Connection, writer: Row, rows: Rows) -> None:
    sums = {
        "executions": np.ones(len(rows), np.bool_),
        "profiled": rows["op_ns"] != UNKNOWN,
        "op_ns": np.maximum(rows["op_ns"], 0),
        "exec_ns": np.maximum(rows["exec_ns"], 0),
    }
    totals = summed(writer, {"node_id": rows["node"]}, sums, least={"first_us": rows["time_us"]})
    accumulate(connection, tables.node_totals, totals, add=sums, least=["first_us"])


def summed(constants: Row, keys: Columns, sums: Columns, least: Columns) -> list[Row]:
    """GROUP BY, in NumPy."""
    order, starts = group_rows(*keys.values())
    columns = {name: key[order[starts]] for name, key in keys.items()}
    for name, values in sums.items():
        kind = np.result_type(values, np.int64)
        columns[name] = np.add.reduceat(values[order], starts, dtype=kind)
    for name, values in least.items():
        columns[name] = np.minimum.reduceat(values[order], starts)
    listed = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{**constants, **dict(zip(columns, values, strict=True))} for values in listed]


def _span(traces: Traces) -> Row:
    span = {"traces": len(traces), "non_finite": int(np.count_nonzero(traces.non_finite))}
    for name, column in (("step", "step"), ("order", "order"), ("us", "time_us")):
        span[f"first_{name}"] = int(traces.rows[column].min())
        span[f"last_{name}"] = int(traces.rows[column].max())
    return span


def _gap_row(gap: events.Gap) -> Row:
    return {
        "id": stable_id(gap.kind, gap.detail),
        "kind": gap.kind,
        "detail": gap.detail,
        "count": gap.count,
        "first_step": gap.first_step if gap.HasField("first_step") else UNKNOWN,
        "last_step": gap.last_step if gap.HasField("last_step") else UNKNOWN,
    }
