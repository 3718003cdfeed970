import math

import numpy as np
import pandas as pd
import pytest

import tensorblame
from tensorblame import InvalidError, NotFoundError, TensorblameError, limits
from tensorblame.v1 import events_pb2 as events
from tests.support.small_runs import WEIGHTS, node, record_training, send, trace

pytestmark = pytest.mark.both_engines


@pytest.fixture(scope="module")
def ask(shared_server, shared_client):
    """Calls a client method on one recorded run."""
    record_training(shared_server, run="tensors")
    return lambda method, *words, **options: getattr(shared_client, method)(
        *words, run="tensors", **options
    )


def counts(reply):
    return [(tensor.name, tensor.traces) for tensor in reply.tensors]


def test_totals_and_scans_agree(server, client):
    for rank in range(2):
        record_training(server, rank)
    whole = client.tensors()
    expected = [("weights:0", 2), ("split:0", 6), ("split:1", 6), ("log:0", 6), ("sum:0", 6)]
    assert counts(whole) == expected
    assert whole.tensors[0].first.elapsed_us == 0
    assert client.tensors(step=range(3)) == whole
    assert counts(client.tensors(rank=1, node="log")) == [("log:0", 3)]
    with pytest.raises(NotFoundError, match="ranks go from 0 to 1"):
        client.tensors(rank=2)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"health": "non-finite"}, [("log:0", 2), ("sum:0", 2)]),
        ({"health": "nan", "exclude": "sum"}, [("log:0", 1)]),
        ({"health": "inf", "op_type": "Sum"}, [("sum:0", 1)]),
        ({"health": "finite", "step": 2}, [("split:0", 1), ("split:1", 1)]),
        ({"health": "not-seen"}, []),
        ({"node": "split", "sort": "size"}, [("split:1", 3), ("split:0", 3)]),
        ({"node": "[lw]", "sort": "traces", "reverse": True}, [("log:0", 3), ("weights:0", 1)]),
        ({"node": "[lw]", "sort": "op-type"}, [("log:0", 3), ("weights:0", 1)]),
    ],
)
def test_tensors_are_filtered_and_sorted(ask, filters, expected):
    assert counts(ask("tensors", **filters)) == expected


def test_a_tensor_is_listed_at_its_first_selected_trace(ask):
    assert ask("tensors", health="nan").tensors[0].first.step == 2


def test_pages_follow_a_reversed_order_of_names(server, client, monkeypatch):
    names = ["a", "a:0", "ab", "b", "é"]
    nodes = [node(id, name) for id, name in enumerate(names, 1)]
    send(server, nodes=nodes, traces=[trace(each.id, each.id) for each in nodes])
    monkeypatch.setattr(limits, "PAGE_ROWS", 2)
    listed = [tensor.name for tensor in client.tensors(sort="name", reverse=True).tensors]
    assert listed == sorted((f"{name}:0" for name in names), reverse=True)


def test_traces_that_were_not_looked_at_do_not_pass_for_healthy(server, client):
    send(server, framework="tensorflow 2.22", traces=[trace(1, 0)])
    assert counts(client.tensors(health="not-seen")) == [("unknown:0", 1)]
    notes = " ".join(client.tensors(health="non-finite").notes)
    assert "1 trace were not looked at" in notes
    assert "FULL_HEALTH" in notes
    send(server, sequence=2, traces=[trace(1, 1, health=events.HEALTH_NON_FINITE)])
    assert "do not tell NaN from Inf" in " ".join(client.tensors(health="nan").notes)


def test_history_goes_by_step_and_rank_into_pandas(server, client, monkeypatch):
    for rank in (1, 0):
        record_training(server, rank)
    monkeypatch.setattr(limits, "PAGE_ROWS", 4)
    frame = pd.DataFrame(client.history("sum"))
    assert frame["step"].tolist() == [0, 0, 1, 1, 2, 2]
    assert frame["rank"].tolist() == [0, 1] * 3
    assert frame["health"].tolist() == ["finite"] * 2 + ["non-finite"] * 4
    assert frame["max"].tolist() == pytest.approx([*np.log([2, 3]), *[math.nan] * 4], nan_ok=True)
    assert (frame["shape"][0], frame["role"][0]) == ((), "loss")


def test_any_list_of_rows_is_a_table(ask, shared_client):
    assert pd.DataFrame(shared_client.table(ask("tensors")))["first.shape"][0] == (3, 4)
    assert pd.DataFrame(shared_client.table(ask("nodes", node="none"))).empty
    assert "tensors" in pd.DataFrame(shared_client.table(shared_client.runs()))["name"].tolist()


def test_the_default_is_slot_zero_and_the_last_stored_value(server, client):
    record_training(server)
    assert client.tensor("split").trace.name == "split:0"
    reply = client.tensor("split:1")
    assert (reply.number, reply.traces, reply.trace.step) == (1, 3, 1)
    assert client.value("split:1", number=0).tolist() == [1, 2]
    assert client.tensor("log", health="inf").trace.step == 1


def test_a_missing_value_says_how_to_record_it(ask):
    assert not ask("tensor", "split:1", number=-1).npy
    with pytest.raises(NotFoundError, match="keep_value=True"):
        ask("value", "sum")


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("[1]", np.s_[1]),
        ("[-1, 2]", np.s_[-1, 2]),
        (":0[ :, ::-2 ]", np.s_[:, ::-2]),
        ("[..., 1:3]", np.s_[..., 1:3]),
        ("[5:]", np.s_[5:]),
    ],
)
def test_slices_are_numpys(ask, text, index):
    np.testing.assert_array_equal(ask("value", f"weights{text}"), WEIGHTS[index], strict=True)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("weights[1 + 1]", {}, InvalidError, "is not an integer"),
        ("weights[]", {}, InvalidError, "is not an integer"),
        ("weights[3]", {}, InvalidError, r"shape is \[3, 4\]"),
        ("weights[::0]", {}, InvalidError, "zero"),
        ("weights[0, 0, 0]", {}, InvalidError, "too many"),
        ("weights:2", {}, NotFoundError, "These slots were: 0"),
        ("weights", {"number": 1}, NotFoundError, "not among 1 trace"),
        ("weights", {"step": 7}, NotFoundError, "last traced step is 2"),
        ("weights", {"step": range(2, 1)}, InvalidError, "exclusive"),
        ("weights", {"health": "ill"}, InvalidError, "not one of"),
    ],
)
def test_a_bad_request_names_its_cause(ask, name, options, error, words):
    with pytest.raises(error, match=words):
        ask("tensor", name, **options)


def test_summaries_suit_each_kind_of_element(shared_server, shared_client):
    values = {
        "mixed[0]": np.array([np.nan, -np.inf, -3, 0, 1, 2, np.inf], np.float16),
        "huge": np.array([1e308, -1e308]),
        "flags": np.array([True, False, True]),
        "complex": np.array([3 + 4j, np.nan]),
        "words": np.array([b"a"]),
    }
    with tensorblame.Writer("kinds", server=shared_server) as writer:
        for name, value in values.items():
            writer.trace(writer.node(name, "Const"), value, keep_value=True)
    mixed, huge, flags, complex_, words = (shared_client.tensor(n, run="kinds") for n in values)
    kinds = ("nan", "negative_inf", "negative", "zero", "positive", "positive_inf", "size")
    assert [getattr(mixed.summary, kind) for kind in kinds] == [1, 1, 1, 1, 2, 1, 7]
    assert mixed.summary.std == pytest.approx(np.std([-3, 0, 1, 2]))
    assert (huge.summary.mean, huge.summary.std) == (0, 1e308)
    assert (flags.summary.positive, flags.summary.zero) == (2, 1)
    assert (complex_.summary.nan, complex_.summary.max) == (1, 5)
    assert not words.HasField("summary")


def test_a_damaged_value_is_an_error(server, client):
    value = events.Value(order=0, npy=b"\x93NUMPY\x01\x00\x04\x00{'a'")
    send(server, nodes=[node(1, "x")], traces=[trace(1, 0)], values=[value])
    with pytest.raises(TensorblameError, match=r"not a sound \.npy"):
        client.tensor("x")
