import pytest

import tensorblame
from tests.support.batches import batch, program, send, trace

# Line 3 calls line 1, which calls itself.
CALLS = {
    **program(),
    "stacks": [
        {"id": 1, "line": 3},
        {"id": 2, "line": 1, "caller_id": 1},
        {"id": 3, "line": 1, "caller_id": 2},
    ],
    "nodes": [{"id": n, "name": name, "stack_id": 3} for n, name in enumerate("abc", 1)],
    "traces": [trace(0, node=2), trace(1, node=3, nan=1)],
}


def test_every_option(server, client):
    def names(**options):
        lines = client.annotate("train.py", **options).lines
        return {
            line.number: (" ".join(line.names), line.more_names) for line in lines if line.nodes
        }

    send(server, batch(**CALLS))
    ranked = ("c b a", 0)
    assert names() == {1: ranked, 3: ranked}
    assert names(stack_top=True) == names(max_line=3) == {1: ranked}
    assert names(min_line=3) == names(stack_top=True, min_line=2) == {3: ranked}
    assert names(tensors=True, stack_top=True) == {1: ("c:0 b:0", 0)}
    assert names(max_names=1, stack_top=True) == {1: ("c", 2)}
    for wrong in ({"min_line": -1}, {"min_line": 2, "max_line": 2}, {"max_names": -1}):
        with pytest.raises(tensorblame.InvalidError):
            names(**wrong)


def test_an_empty_answer_says_why(server, client):
    with pytest.raises(tensorblame.NotFoundError, match="No run is stored"):
        client.annotate("train.py")
    assert "No run is stored" in client.runs().notes[0]
    send(server, batch(1, source_files=[{"index": 1, "path": "/idle.py", "text": "pass"}]))
    with pytest.raises(tensorblame.TensorblameError, match="has no graph"):
        client.annotate("idle.py")
    send(server, batch(2, **program()))
    assert client.annotate("idle.py").notes == ["These lines made no node."]
    assert client.annotate("train.py").notes == ["No node of these lines was traced."]
    for ask in (client.annotate, client.source):
        assert ask("train.py", min_line=9).notes == [
            "No line is in range: /work/train.py has 3 lines."
        ]


def test_a_file_with_no_text_shows_the_lines_that_made_nodes(server, client):
    files = [{"path": "/gone.py", "unreadable_reason": "Permission denied"}]
    send(server, batch(**{**program(line=40), "source_files": files}))
    reply = client.annotate("gone.py")
    assert [(line.number, line.names) for line in reply.lines] == [(40, ["add"])]
    assert reply.notes[0] == "The text of /gone.py was not recorded: Permission denied"


def test_stacks_that_loop_or_never_arrive(server, client):
    stacks = [{"id": 1, "line": 1, "caller_id": 2}, {"id": 2, "line": 2, "caller_id": 1}]
    nodes = [{"id": 1, "name": "looped", "stack_id": 1}, {"id": 2, "name": "lost", "stack_id": 9}]
    send(server, batch(**{**program(), "stacks": stacks, "nodes": nodes}))
    assert [line.names for line in client.annotate("train.py").lines] == [["looped"]] * 2 + [[]]
