"""A dump that TensorFlow's ring buffer cut down is explained, and no other is accused."""

import re

import pytest

from tests.support import dumps


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("ring_traces", ["graph traces"]),
        ("ring_loop", ["graph traces"]),
        ("ring_eager", ["eager executions"]),
        ("ring_small", ["eager executions", "graph traces"]),
        ("ring_unfilled", []),
        ("whole_thousand", []),
        ("whole_loop", []),
        ("filtered", []),
        ("keras", []),
        ("eager", []),
        ("NO_TENSOR", []),
        ("FULL_TENSOR", []),
    ],
)
def test_losses(name, cut, made, shared_server, shared_client, run):
    for _ in range(2):
        notes = dumps.import_dump(made / name, shared_server, run).notes
        assert re.findall(r"dropped the earlier ([\w ]+)", " ".join(notes)) == cut
    gaps = [gap for gap in dumps.summary(shared_client, run).gaps if "ring" in gap]
    assert gaps == notes
    assert all("circular_buffer_size=-1" in note for note in notes)


def test_a_dump_in_which_nothing_ran(made, shared_server, run):
    (note,) = dumps.import_dump(made / "nothing", shared_server, run).notes
    assert "holds no execution and no trace" in note
