"""The graph, values and steps of real tfdbg v2 dumps."""

import numpy as np
import pytest

from tests.support import dumps

pytestmark = pytest.mark.both_engines


@pytest.fixture(scope="module")
def imported(tmp_path_factory, shared_server):
    """Imports a dump by name, and returns its run's."""

    def run_of(name):
        run = f"inspected {name}"
        with dumps.importer(dumps.make(tmp_path_factory) / name, shared_server, run) as importer:
            importer.finish(dumps.no_progress)
        return run

    return run_of


def test_values_are_those_of_tensorflows_reader(imported, shared_client, tmp_path_factory):
    traces = dumps.facts(dumps.make(tmp_path_factory) / "FULL_TENSOR")["traces"]
    expected = [value for (_, name), slot, _, value in traces if (name, slot) == ("split", 1)]
    run = imported("FULL_TENSOR")
    assert len(expected) == len(shared_client.traces("split:1", run=run).traces) > 1
    for number, value in enumerate(expected):
        np.testing.assert_array_equal(shared_client.value("split:1", run=run, number=number), value)


def test_a_step_has_its_graph_before_the_call_that_ran_it(imported, shared_client):
    stops = shared_client.step(2, run=imported("graph"), count=1000).stops
    names = [stop.node.name for stop in stops]
    assert (
        names.index("eager/RandomStandardNormal")
        < names.index("Relu")
        < names.index("eager/descend_1")
    )


def test_an_eager_stop_has_its_line_and_its_own_inputs(imported, shared_client):
    first, second = shared_client.step(2, run=imported("eager"), to="eager/Relu", count=2).stops
    assert first.frame.line == dumps.line_of("tf.nn.relu")
    assert [each.trace.step for each in first.inputs] == [2]
    assert first.inputs[0].trace.order < first.outputs[0].order < second.inputs[0].trace.order


def test_a_mode_without_figures_is_not_seen(imported, shared_client):
    reply = shared_client.tensors(run=imported("NO_TENSOR"), health="non-finite")
    assert not reply.tensors
    assert "FULL_HEALTH" in reply.notes[1]
