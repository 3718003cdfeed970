import unicodedata

import pytest

import tensorblame
from tests.support.batches import batch, send, trace

PATHS = ["/lib/model.py", "/work/a/util.py", "/work/b/util.py", "/work/größe/model.py"]


@pytest.fixture
def client(server, client):
    files = [
        {"index": index, "path": path, "text": path, "is_library": index == 0}
        for index, path in enumerate(PATHS)
    ]
    stacks = [
        {"id": 1, "file_index": 3, "line": 9},
        {"id": 2, "file_index": 0, "line": 5, "caller_id": 1},
        {"id": 3, "file_index": 3, "line": 4, "caller_id": 1},
    ]
    nodes = [
        {"id": 1, "name": "dense/add", "stack_id": 2},
        {"id": 2, "name": "loss", "stack_id": 3},
    ]
    traces = [trace(0), trace(1), trace(2, node=2)]
    send(
        server,
        batch(run="resnet-50", source_files=files, stacks=stacks, nodes=nodes, traces=traces),
    )
    return client


def listing(client, **options):
    files = client.sources(**options).files
    return [(PATHS.index(f.path), f.nodes, f.tensors, f.dumps, f.first_line) for f in files]


def test_user_code_comes_first_and_filters_match_from_the_start(client):
    idle = [(1, 0, 0, 0, 0), (2, 0, 0, 0, 0)]
    assert listing(client) == [*idle, (3, 2, 2, 3, 4), (0, 1, 1, 2, 5)]
    assert listing(client, path="/work/./") == idle
    assert listing(client, node="dense") == [(3, 1, 1, 2, 9), (0, 1, 1, 2, 5)]
    assert listing(client, path="util") == listing(client, node="add") == []
    assert "try '.*' before it" in client.sources(path="util").notes[0]
    assert "matches 'add' from its start" in client.sources(node="add").notes[0]


def test_patterns_run_on_re2(client):
    for pattern in ("(?=a)", r"(a)\1", "(", "a" * 5000):
        with pytest.raises(tensorblame.InvalidError, match=r"^path_pattern: "):
            client.sources(path=pattern)


def test_a_file_is_named_by_any_unambiguous_tail(client):
    decomposed = unicodedata.normalize("NFD", "größe/model.py")
    for typed in ("model.py", "./model.py", "größe\\model.py", decomposed, PATHS[3]):
        assert client.source(typed).lines[0].text == PATHS[3]
    assert client.source("lib/model.py").path == PATHS[0]
    with pytest.raises(tensorblame.InvalidError, match=r"a/util\.py; /work/b/util\.py"):
        client.source("util.py")


def test_the_nearest_name_is_suggested(client):
    with pytest.raises(tensorblame.NotFoundError, match="Did you mean 'resnet-50'"):
        client.sources(run="resnet50")
    with pytest.raises(tensorblame.NotFoundError, match=r"Did you mean .*größe/model\.py"):
        client.annotate("odel.py")
    with pytest.raises(tensorblame.NotFoundError, match="`tensorblame sources` lists"):
        client.annotate("zzz")
