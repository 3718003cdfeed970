import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorblame.columns import codec, executions, trace_wire
from tensorblame.columns.traces import COUNTS, MAGNITUDES, Traces, sort_order
from tensorblame.errors import InvalidError
from tensorblame.v1 import events_pb2 as events

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)
int64 = st.integers(-(2**63), 2**63 - 1)
number = st.integers(0, 2**62)


@quick
@given(st.lists(int64))
def test_integers_survive(values):
    array = np.array(values, np.int64)
    assert codec.unpack_ints(codec.pack_ints(array), len(values), "").tolist() == values
    packed = codec.pack_differences(array)
    assert codec.unpack_differences(packed, len(values), "").tolist() == values


@pytest.mark.parametrize("bits", range(64))
def test_integers_survive_at_the_edge_of_each_width(bits):
    values = [-(2**bits), 2**bits - 1, 2**bits - 1, 0]
    packed = codec.pack_ints(np.array(values))
    assert codec.unpack_ints(packed, 4, "").tolist() == values
    assert codec.unpack_differences(packed, 4, "").tolist() == np.cumsum(values).tolist()


@quick
@given(st.data())
def test_rows_sort_alike_whatever_the_range_of_their_keys(data):
    ranges = st.sampled_from([(0, 0), (-3, 3), (2**40, 2**40 + 255), (0, 65535), (-(2**63), 2**62)])
    keys = [st.integers(*each) for each in data.draw(st.lists(ranges, min_size=1, max_size=3))]
    rows = data.draw(st.lists(st.tuples(*keys), max_size=30))
    columns = np.array(rows, np.int64).reshape(-1, len(keys)).T
    assert sort_order(*columns).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


@quick
@given(st.lists(st.floats()))
def test_floats_survive_to_the_bit(values):
    array = np.array(values, np.float64)
    assert (
        codec.unpack_floats(codec.pack_floats(array), len(array), "").tobytes() == array.tobytes()
    )


def test_the_format_is_the_one_that_the_proto_states():
    planes = bytes([0, 1, 2, 0x58]) + bytes([0, 0, 0, 2])
    assert codec.unpack_ints(zstandard.compress(planes), 4, "").tolist() == [0, -1, 1, 300]
    assert zstandard.decompress(codec.pack_ints(np.array([0, -1, 1, 300]))) == planes


@pytest.mark.parametrize(
    "data",
    [
        b"not zstd",
        zstandard.compress(bytes(5)),
        zstandard.compress(bytes(1 << 24)),
        codec.pack_ints(np.array([1, 2, 3, 1 << 40]))[:-4],
        codec.pack_ints(np.array([1, 2, 3, 4]))[:5],
        codec.pack_ints(np.array([1, 2, 3, 4])) + b"tail",
    ],
    ids=["junk", "ragged", "huge", "cut", "header only", "trailing bytes"],
)
def test_a_malformed_column_is_refused(data):
    with pytest.raises(InvalidError, match=r"^column: "):
        codec.unpack_ints(data, 4, "column")


@st.composite
def traces(draw):
    order = draw(number)
    return events.Trace(
        tensor={"node_id": draw(int64), "slot": draw(st.sampled_from([0, 1, 2**31 - 1]))},
        order=order,
        step=draw(st.none() | number),
        time_us=draw(number),
        role=draw(st.sampled_from(events.Role.values())),
        layout=draw(st.sampled_from([{}, {"dtype": "int8"}, {"shape": {}}, {"device": "cpu"}])),
        inputs=draw(st.lists(st.integers(-1, order - 1), max_size=3)),
        **{name: draw(st.none() | number) for name in COUNTS},
        **{name: draw(st.none() | st.floats(allow_nan=False)) for name in MAGNITUDES},
    )


def plainly(table):
    fields = [name for name in table.rows.dtype.names if name != "layout"]
    return (
        repr(table.rows[fields].tolist()),
        [table.layouts[index] for index in table.rows["layout"]],
        table.inputs.tolist(),
    )


@quick
@given(st.lists(traces(), min_size=1, max_size=5), st.integers(0, 5))
def test_columns_say_what_plain_messages_say(messages, cut):
    whole = trace_wire.in_batch(events.Batch(traces=messages))
    parts = [trace_wire.in_batch(events.Batch(traces=p)) for p in (messages[:cut], messages[cut:])]
    assert whole.rows["order"].tolist() == [message.order for message in messages]
    assert plainly(trace_wire.decode(trace_wire.encode(Traces.join(parts)))) == plainly(whole)


@quick
@given(st.lists(st.tuples(int64, number, number, st.integers(-1, 10**12), st.just(-1))))
def test_executions_survive(rows):
    columns = executions.encode(np.array(rows, executions.ROW))
    assert executions.in_batch(events.Batch(execution_columns=columns)).tolist() == rows
