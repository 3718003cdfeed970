import pytest

from tests.support.small_runs import record_times, send

pytestmark = pytest.mark.both_engines


@pytest.fixture(scope="module")
def run(shared_server):
    record_times(shared_server, "times")
    return "times"


def costs(reply):
    return {
        line.number: (line.nodes, line.executions, line.op_ns, line.exec_ns)
        for line in reply.lines
        if line.nodes
    }


def test_times_are_summed_over_the_scope(server, client):
    record_times(server)
    whole = client.profile()
    top = whole.nodes[0]
    assert (top.name, top.executions, top.op_ns, top.exec_ns) == ("bias", 4, 80_000, 84_000)
    assert (top.path, top.line, top.function, top.start_us) == ("/app/model.py", 2, "layer", 1)
    assert (whole.op_ns, whole.exec_ns) == (144_000, 160_000)
    assert client.profile(step=range(2)) == whole
    assert client.profile(rank=1).op_ns == client.profile(step=1).op_ns == 72_000
    assert "in those steps" in client.profile(step=2).notes[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sort": "start"}, "matmul bias relu copy"),
        ({"sort": "op-time", "reverse": True}, "copy relu matmul bias"),
        ({"sort": "name"}, "bias copy matmul relu"),
        ({"sort": "op-type", "reverse": True}, "relu matmul copy bias"),
        ({"sort": "line"}, "copy bias matmul relu"),
        ({"device": "cpu"}, "relu copy"),
        ({"node": "m|r", "op_type": "Relu"}, "relu"),
        ({"path": "/app"}, "bias matmul relu"),
        ({"path": "/lib"}, "matmul"),
        ({"min_line": 2, "max_line": 5}, "bias matmul"),
        ({"min_op_ns": 40_001}, "bias"),
        ({"min_exec_ns": 44_000}, "bias matmul"),
    ],
)
def test_nodes_are_filtered_and_sorted(shared_client, run, options, expected):
    assert [
        node.name for node in shared_client.profile(run=run, **options).nodes
    ] == expected.split()


def test_time_counts_at_the_innermost_line_of_user_code(shared_client, run):
    def annotate(file, **options):
        return costs(shared_client.annotate_profile(file, run=run, **options))

    assert annotate("model.py") == {2: (2, 8, 120_000, 128_000), 5: (1, 4, 20_000, 24_000)}
    assert annotate("model.py", op_type="Add", step=0, rank=0) == {2: (1, 1, 20_000, 21_000)}
    assert annotate("model.py", min_line=3).keys() == {5}
    assert annotate("ops.py") == {1: (1, 4, 40_000, 44_000)}


@pytest.mark.parametrize(
    ("framework", "remedy"),
    [("torch 2.13", "trace(profile=True)"), ("tensorflow", "v1.Recorder")],
)
def test_a_run_without_times_says_how_to_record_them(
    shared_server, shared_client, framework, remedy
):
    send(shared_server, f"untimed {framework}", framework=framework)
    assert remedy in shared_client.profile(run=f"untimed {framework}").notes[0]
