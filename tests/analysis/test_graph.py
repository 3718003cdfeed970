import pytest

from tensorblame import InvalidError, NotFoundError, limits
from tensorblame.v1 import events_pb2 as events
from tests.support.small_runs import node, record_training, send, trace


def outline(reply):
    marks = {(False, False): "", (True, False): " again", (False, True): " cut"}
    return [f"{b.depth} {b.neighbor.name}{marks[b.repeated, b.cut]}" for b in reply.branches]


def test_nodes_are_filtered(server, client):
    record_training(server)
    assert [each.name for each in client.nodes().nodes] == ["log", "split", "sum", "weights"]
    assert [each.name for each in client.nodes(node="s", op_type="Su").nodes] == ["sum"]
    assert [each.name for each in client.nodes(module="dense").nodes] == ["weights"]
    assert "none passes" in client.nodes(device="gpu").notes[0]


def test_a_node_has_its_edges_totals_and_stack(server, client):
    record_training(server)
    reply = client.node("log:0")
    assert (reply.node.traces, reply.node.non_finite_traces) == (3, 2)
    assert [(each.name, each.slot) for each in reply.inputs] == [("split", 1)]
    assert [each.name for each in reply.recipients] == ["sum"]
    assert reply.stack[-1].text.strip().startswith('log = writer.node("log"')
    assert (reply.node.path, reply.node.line) == (reply.stack[-1].path, reply.stack[-1].line)


def test_a_node_has_control_edges_attributes_and_its_forward_node(server, client):
    middle = node(2, "grad", [1, 99], control=[3], attributes={"T": "float32"}, forward_id=1)
    send(server, nodes=[node(1, "a"), middle, node(3, "before"), node(4, "after", control=[2])])
    reply = client.node("grad")
    assert [each.name for each in reply.inputs] == ["a", ""]
    assert [each.name for each in reply.control_inputs] == ["before"]
    assert [each.name for each in reply.control_recipients] == ["after"]
    assert (dict(reply.attributes), reply.forward.name) == ({"T": "float32"}, "a")
    assert "no stack" in reply.notes[0]


def test_a_shared_name_means_the_traced_node_or_needs_an_id(server, client):
    graphs = [events.Graph(id=1, name="train"), events.Graph(id=2, name="test")]
    send(server, graphs=graphs, nodes=[node(7, "x", graph_id=1), node(-8, "x", graph_id=2)])
    with pytest.raises(InvalidError, match=r"--id -8 \(test\); --id 7 \(train\)"):
        client.node("x")
    assert client.node("x", id=-8).node.graph == "test"
    send(server, sequence=2, traces=[trace(7, 0)])
    assert client.node("x").node.graph == "train"
    with pytest.raises(NotFoundError, match="has that id"):
        client.node("x", id=9)


def test_a_misspelled_name_gets_a_suggestion(server, client):
    record_training(server)
    with pytest.raises(NotFoundError, match="Did you mean 'weights'"):
        client.inputs("wieghts:0")


def test_a_cycle_ends(server, client):
    send(server, nodes=[node(1, "a", [2]), node(2, "b", [3]), node(3, "c", [1, 3])])
    assert outline(client.inputs("a", depth=0)) == ["1 b", "2 c", "3 a again", "3 c again"]
    assert outline(client.outputs("a", depth=0)) == ["1 c", "2 b", "3 a again", "2 c again"]


def test_a_bound_hides_nothing_that_a_shorter_path_reaches(server, client):
    chain = [node(2, "long", [3]), node(3, "shared", [4]), node(4, "deep", [5]), node(5, "leaf")]
    send(server, nodes=[node(1, "root", [2, 3]), *chain])
    expected = ["1 long", "2 shared again", "1 shared", "2 deep cut"]
    assert outline(client.inputs("root", depth=2)) == expected


def test_control_edges_and_slots_choose_branches(server, client):
    readers = [node(2, "first", [1, 1]), node(3, "second", [(1, 1)]), node(4, "after", control=[1])]
    send(server, nodes=[node(1, "split"), *readers])
    assert outline(client.outputs("split")) == ["1 first", "1 second"]
    assert "--control" in client.outputs("split").notes[0]
    assert outline(client.outputs("split:1", control=True)) == ["1 second", "1 after"]


def test_a_ladder_deeper_than_a_page_is_walked_whole(server, client):
    depth = limits.PAGE_ROWS + 500
    rungs = [node(id, f"n{id}", [id - 1, id - 1]) for id in range(2, depth + 2)]
    send(server, nodes=[node(1, "n1"), *rungs])
    branches = client.inputs(f"n{depth + 1}", depth=0).branches
    assert (len(branches), max(branch.depth for branch in branches)) == (2 * depth, depth)
