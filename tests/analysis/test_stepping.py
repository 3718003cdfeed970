import pytest

from tensorblame import InvalidError, NotFoundError
from tests.support.small_runs import node, record_training, send, trace


def names(reply):
    return [(stop.position, stop.node.name) for stop in reply.stops]


def test_a_step_is_walked_both_ways(server, client):
    record_training(server)
    ops = [(1, "split"), (2, "log"), (3, "sum")]
    assert names(client.step(1, count=9)) == ops
    assert names(client.step(1, count=9, backward=True)) == ops[::-1]
    assert names(client.step(1, start=1)) == [(2, "log")]
    assert names(client.step(1, start=2, backward=True)) == [(1, "split")]
    assert names(client.step(1, to="sum:0")) == [(3, "sum")]
    assert "last op" in client.step(1, start=3).notes[0]


def test_a_stop_has_its_line_outputs_and_inputs_from_earlier_steps(server, client):
    record_training(server)
    [stop] = client.step(2).stops
    assert 'writer.node("split"' in stop.frame.text
    assert [each.name for each in stop.outputs] == ["split:0", "split:1"]
    assert [(each.name, each.trace.step) for each in stop.inputs] == [("weights:0", 0)]


def test_the_walk_finds_the_first_step_and_rank_that_went_bad(server, client):
    send(server, nodes=[node(1, "x")], traces=[trace(1, 0, step=0), trace(1, 1, step=1)])
    assert "not looked at" in client.step(non_finite=True).notes[1]
    record_training(server, rank=1)
    reply = client.step(non_finite=True)
    assert (reply.step, reply.rank, names(reply)) == (1, 1, [(2, "log")])
    assert reply.stops[0].inputs[0].trace.min == 0
    assert "no non-finite trace" in client.step(0, non_finite=True).notes[0]


def test_a_graphs_inputs_are_matched_by_loop_iteration(server, client):
    nodes = [node(1, "start"), node(2, "counter"), node(3, "add", [1, 2, 4]), node(4, "untraced")]
    # The second trace of the counter was written after that of its reader.
    traces = [trace(id, order) for order, id in enumerate([1, 2, 3, 3, 2])]
    send(server, nodes=nodes, traces=traces)
    reply = client.step(to="add", count=2)
    assert reply.step == -1
    assert [[each.trace.order for each in s.inputs[:2]] for s in reply.stops] == [[0, 1], [0, 4]]
    last = reply.stops[0].inputs[2]
    assert (last.name, last.HasField("trace")) == ("untraced:0", False)


def test_a_bad_request_names_its_cause(server, client):
    send(server, "empty", framework="torch 2.13")
    with pytest.raises(NotFoundError, match=r"tensorblame\.trace\(\)"):
        client.step()
    record_training(server)
    with pytest.raises(NotFoundError, match="last traced step is 2"):
        client.step(3)
    with pytest.raises(InvalidError, match="count"):
        client.step(count=1001)
