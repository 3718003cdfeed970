"""Columns are refused with an InvalidError, or decode to a table that survives a round trip."""

import numpy as np
import zstandard

from tensorblame.columns import codec, executions, trace_wire
from tensorblame.errors import InvalidError
from tensorblame.v1 import events_pb2 as events


def check(choose):
    batch = events.Batch()
    columns = choose.pick((batch.trace_columns, batch.execution_columns))
    count = choose.below(6)
    columns.count = choose.integer(32) if choose.one_in(16) else count
    columns.node_ids.extend([1, *choose.several(choose.integer, 3)])
    for _ in range(choose.below(3)):
        choose.fill(batch.trace_columns.layouts.add())
    names = [field.name for field in columns.DESCRIPTOR.fields if field.type == field.TYPE_BYTES]
    for name in choose.several(lambda: choose.pick(names), 8):
        setattr(columns, name, column(choose, choose.below(8) if name == "inputs" else count))
    if choose.one_in(4):
        batch.traces.extend(choose.several(lambda: choose.message(events.Trace), 2))
        batch.executions.extend(choose.several(lambda: choose.message(events.Execution), 2))

    try:
        traces, executed = trace_wire.in_batch(batch), executions.in_batch(batch)
    except InvalidError:
        return
    again = trace_wire.decode(trace_wire.encode(traces))
    assert facts(again) == facts(traces)
    batch = events.Batch(execution_columns=executions.encode(executed))
    assert executions.in_batch(batch).tobytes() == executed.tobytes()


def column(choose, count):
    sound = codec.pack_ints(np.array([choose.integer() for _ in range(count)], np.int64))
    match choose.below(10):
        case 7:
            return choose.spoiled(sound)
        case 8:  # A sound frame of any length, which it may not state.
            packer = zstandard.ZstdCompressor(write_content_size=choose.one_in(2))
            return packer.compress(choose.raw(48) * choose.pick((1, 1, 1 << 12)))
        case 9:  # A frame that claims any length.
            return (
                sound[:4] + b"\xe0" + choose.integer(signed=False).to_bytes(8, "little") + sound[6:]
            )
    return sound


def facts(traces):
    """What the table says, however its layouts are numbered and its NaNs are spelled."""
    rows = traces.rows[:100]
    figures = rows[[name for name in rows.dtype.names if name != "layout"]]
    layouts = [traces.layouts[index] for index in rows["layout"]]
    return len(traces), repr(figures.tolist()), layouts, traces.inputs.tolist()
