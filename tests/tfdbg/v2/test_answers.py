"""Our answers against those worked out from TensorFlow's DebugDataReader."""

import numpy as np
import pytest

from tensorblame.columns.values import from_npy
from tests.support import dumps, stored

MODES = ["NO_TENSOR", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "SHAPE", "FULL_TENSOR"]
MODEL = "größe 1/model.py"
on_sqlite = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


def graph_names(line):
    return {name for name in line.names if not name.startswith("eager/")}


@pytest.mark.parametrize("name", [*MODES, "graph", "eager", "keras", "filtered", "ring_traces"])
def test_traces_by_file(name, made, imported, shared_client):
    found = dumps.facts(made / name)
    ops = dumps.ops(found)
    files = shared_client.sources(run=imported(name)).files

    assert sorted(file.path for file in files) == sorted(found["sources"])
    for file in files:
        own = [op for op in ops if any(path == file.path for path, _, _ in op.stack)]
        assert file.tensors == sum(len(op.traces_by_slot) for op in own), file.path
        assert file.dumps == sum(op.traces_by_slot.total() for op in own), file.path
        assert file.first_line == min(dumps.by_line(own, file.path), default=0), file.path
        # An eager op with no output is a node for each set of inputs that it had.
        if all(op.name or op.traces_by_slot for op in own):
            assert file.nodes == len(own), file.path
        assert file.is_library == ("größe 1" not in file.path), file.path


@pytest.mark.parametrize("name", [*MODES, "eager", "keras"])
@pytest.mark.parametrize(
    "options",
    [{}, {"stack_top": True}, {"stack_top": True, "min_line": 14, "max_line": 44}],
    ids=["all", "stack top", "stack top in a range"],
)
def test_annotation(name, options, made, imported, shared_client):
    ops = shared_client.annotate(MODEL, run=imported(name), **options)
    tensors = shared_client.annotate(MODEL, run=imported(name), tensors=True, **options)
    wanted = range(options.get("min_line", 1), options.get("max_line", 1000))
    all_ops = dumps.ops(dumps.facts(made / name))
    expected = dumps.by_line(all_ops, ops.path, options.get("stack_top"), wanted)

    assert [line.text for line in ops.lines] == dumps.MODEL.split("\n")[:-1][
        wanted.start - 1 : wanted.stop - 1
    ]
    assert {line.number for line in ops.lines if line.names} == expected.keys()
    for line, tensor_line in zip(ops.lines, tensors.lines, strict=True):
        own = expected.get(line.number, [])
        assert graph_names(line) == {op.name for op in own if op.name}
        assert graph_names(tensor_line) == {
            f"{op.name}:{slot}" for op in own if op.name for slot in op.traces_by_slot
        }
        assert len(line.names) == len(set(line.names))
        assert line.traces == sum(op.traces_by_slot.total() for op in own)


@pytest.mark.parametrize(
    ("mode", "of_log", "of_division"),
    [
        ("NO_TENSOR", (0, 0, 0, 0), (0, 0, 0, 0)),
        ("SHAPE", (0, 0, 0, 0), (0, 0, 0, 0)),
        ("CURT_HEALTH", (6, 4, 0, 0), (6, 4, 0, 0)),
        ("CONCISE_HEALTH", (6, 4, 2, 4), (6, 4, 0, 4)),
        ("FULL_HEALTH", (6, 4, 2, 4), (6, 4, 0, 4)),
        ("FULL_TENSOR", (6, 4, 2, 4), (6, 4, 0, 4)),
    ],
)
def test_nan_and_inf_counts(mode, of_log, of_division, imported, shared_client):
    """Three inputs, run eagerly and in a graph: one gives NaN and Inf, one Inf, one neither."""
    lines = shared_client.annotate(MODEL, run=imported(mode)).lines
    log, division = (lines[dumps.line_of(code) - 1] for code in ("tf.math.log(", "1.0 / x"))

    def counts(line):
        return line.measured_traces, line.non_finite_traces, line.nan_traces, line.inf_traces

    assert counts(log) == of_log
    assert counts(division)[1:] == of_division[1:]  # Its constant is traced in some modes.


def test_a_loop_body_is_traced_on_each_turn(imported, shared_client):
    lines = shared_client.annotate(MODEL, run=imported("whole_loop")).lines
    assert lines[dumps.line_of("x * 0.5") - 1].traces == 2 * 600  # A constant and a product.


@on_sqlite
@pytest.mark.parametrize(
    ("mode", "columns"),
    [
        ("CONCISE_HEALTH", {"size": 1, "negative_inf": 2, "positive_inf": 3, "nan": 4}),
        (
            "FULL_HEALTH",
            {"size": 4, "negative_inf": 5, "positive_inf": 6, "nan": 7, "negative": 8, "zero": 9},
        ),
        ("SHAPE", {"size": 3}),
    ],
)
def test_each_graph_trace_keeps_its_figures(mode, columns, made, server, database):
    dumps.import_dump(made / mode, server, "run")
    traces = stored.traces(database, "run")
    rows = traces.rows[traces.rows["order"] % 2 == 0]
    _, slots, seconds, vectors = zip(*dumps.facts(made / mode)["traces"], strict=True)

    assert rows["slot"].tolist() == list(slots)
    assert rows["time_us"].tolist() == [round(each * 1e6) for each in seconds]
    for name, place in columns.items():
        assert rows[name].tolist() == [vector[place] for vector in vectors], name
    if mode == "SHAPE":
        shapes = [tuple(vector[4 : 4 + int(vector[2])]) for vector in vectors]
        assert [traces.layouts[index].shape for index in rows["layout"]] == shapes


@on_sqlite
def test_full_tensors_keep_their_values(made, server, database):
    dumps.import_dump(made / "FULL_TENSOR", server, "run")
    expected = [value for *_, value in dumps.facts(made / "FULL_TENSOR")["traces"]]
    assert any(value is not None and np.isnan(value).any() for value in expected)
    for number, value in enumerate(expected):
        if value is not None:
            found = from_npy(stored.value(database, "run", 2 * number))
            np.testing.assert_array_equal(found, value, strict=True)


@pytest.mark.parametrize("name", ["graph", "eager", "keras"])
def test_steps_are_inferred(name, imported, shared_client):
    assert dumps.summary(shared_client, imported(name)).steps == 5


@on_sqlite
def test_each_step_of_a_graph_has_the_same_traces(made, server, database):
    dumps.import_dump(made / "graph", server, "run")
    rows = stored.traces(database, "run").rows
    steps = rows["step"][rows["order"] % 2 == 0]
    assert steps.tolist() == np.repeat(range(5), len(steps) // 5).tolist()


def test_source_forms(imported, shared_client):
    run = imported("forms")
    lines = shared_client.annotate("crlf.py", run=run).lines
    assert [(line.text, bool(line.names)) for line in lines] == [
        ("import tensorflow as tf", False),
        ("\f", False),
        ("def double(x):", False),
        ("    return x * 2  # é", True),
    ]
    zipped = shared_client.annotate("app.par/app.py", run=run).lines
    assert [line.text for line in zipped if line.names] == ["    return tf.ones(2) + 1"]


def test_calls_with_many_inputs_and_outputs(made, imported, shared_client):
    found = dumps.facts(made / "wide")
    expected = len(found["traces"]) + sum(outputs for _, _, outputs, _ in found["executions"])
    assert dumps.summary(shared_client, imported("wide")).traces == expected


def test_outputs_whose_slots_are_unsure_are_reported(imported, shared_client):
    gaps = dumps.summary(shared_client, imported("ints_only")).gaps
    assert any("only some outputs of an eager Unique" in gap for gap in gaps)
