"""Our answers equal TensorFlow's own, on one call that was both streamed and dumped."""

from collections import Counter, defaultdict

import numpy as np
import pytest

both_ways = pytest.mark.parametrize("run", ["streamed", "dumped"])


@both_ways
def test_every_value_of_every_tensor(recorded, run):
    client, values = recorded.client, recorded.answers["values"]
    counts = {tensor.name: tensor.traces for tensor in client.tensors(run=run).tensors}
    assert counts == {name: len(arrays) for name, arrays in values.items()}
    assert counts["while/mul:0"] == 10
    assert values["large:0"][0].nbytes > 4_096_000
    assert sum(map(len, values["words:0"][0])) > 4_096_000
    for name, arrays in values.items():
        for number, array in enumerate(arrays):
            np.testing.assert_array_equal(client.value(name, run=run, number=number), array, name)


@both_ways
def test_non_finite_tensors(recorded, run):
    found = recorded.client.tensors(run=run, health="non-finite").tensors
    assert [tensor.name for tensor in found] == recorded.answers["non_finite"] == ["log:0"]


@both_ways
def test_every_node_and_edge(recorded, run):
    nodes = recorded.answers["nodes"]
    assert nodes["count"]["control_recipients"]
    for name, expected in nodes.items():
        reply = recorded.client.node(name, run=run)
        assert expected == {
            "op_type": reply.node.op_type,
            "device": reply.node.device,
            "attributes": set(reply.attributes),
            "inputs": [f"{each.name}:{each.slot}".removesuffix(":0") for each in reply.inputs],
            "control_inputs": [each.name for each in reply.control_inputs],
            # The recorder also knows the ops that did not run.
            "recipients": {each.name for each in reply.recipients} & nodes.keys(),
            "control_recipients": {each.name for each in reply.control_recipients} & nodes.keys(),
        }


@both_ways
def test_a_stack_and_a_tree(recorded, run):
    stack = recorded.client.node("log", run=run).stack
    assert [(f.path, f.line, f.function) for f in stack] == recorded.answers["stack"]
    tree = recorded.client.inputs("log", run=run, depth=0, control=True).branches
    assert {branch.neighbor.name for branch in tree} == recorded.answers["ancestors"]


@both_ways
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("stack_top", [False, True])
def test_annotations(recorded, run, tensors, stack_top):
    expected = {
        n: set(names) for n, names in recorded.answers["annotations"][tensors, stack_top].items()
    }
    if run == "streamed" and not tensors:  # A stream holds only the ops that ran.
        expected = {n: names & recorded.answers["nodes"].keys() for n, names in expected.items()}
    lines = recorded.client.annotate(
        "model.py", run=run, tensors=tensors, stack_top=stack_top
    ).lines
    found = {line.number: set(line.names) for line in lines if line.names}
    assert found == {number: names for number, names in expected.items() if names}
    [call] = [line for line in lines if "log = scaled_log(x)" in line.text]
    assert bool(call.names) != stack_top


def test_source_files(recorded):
    found = {
        file.path: (file.is_library, file.nodes, file.dumps, file.first_line)
        for file in recorded.client.sources(run="dumped").files
    }
    # TensorFlow's count of tensors takes in those that were never dumped.
    expected = {
        path: (lib, nodes, dumps, first)
        for path, lib, nodes, _, dumps, first in recorded.answers["sources"]
    }
    assert found == expected


def test_the_time_of_each_node(recorded):
    totals, places = defaultdict(Counter), {}
    for name, device, path, line, op_us, exec_us in recorded.answers["executions"]:
        if not name.startswith(("__dbg_", "__copy_")):
            totals[name].update(executions=1, op_ns=1000 * op_us, exec_ns=1000 * exec_us)
            places[name] = device, path, line
    nodes = recorded.client.profile(run="dumped").nodes
    assert {node.name: (node.device, node.path, node.line) for node in nodes} == places
    for node in nodes:
        assert {field: getattr(node, field) for field in totals[node.name]} == totals[node.name]


@pytest.mark.parametrize("op_type", ["", "Mul"])
def test_the_time_of_each_line(recorded, op_type):
    lines = recorded.client.annotate_profile("model.py", run="dumped", op_type=op_type).lines
    found = {
        line.number: (line.nodes, line.executions, line.op_ns / 1000, line.exec_ns / 1000)
        for line in lines
        if line.nodes
    }
    assert found == recorded.answers["line_costs"][op_type]
    assert any(executions > nodes for nodes, executions, *_ in found.values())


@both_ways
def test_a_loop_is_stepped_through_with_the_inputs_of_each_turn(recorded, run):
    stops = recorded.client.step(run=run, to="while/mul", count=99).stops
    assert len(stops) == 10
    for stop in stops:
        assert "tf.while_loop" in stop.frame.text
        before, factor = (each.trace.max for each in stop.inputs)
        assert stop.outputs[0].max == pytest.approx(before * factor)


def test_attributes_are_readable(recorded):
    def attributes(name):
        return recorded.client.node(name, run="streamed").attributes

    assert attributes("table")["value"] == "float32[1100, 1000]"
    assert attributes("count/value")["value"] == "float32[] 1.0"
    assert (attributes("halves")["T"], attributes("halves")["num_split"]) == ("float32", "2")
    assert attributes("count")["_class"] == "['loc:@calls']"
