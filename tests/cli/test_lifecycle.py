"""`export`, `import`, `prune` and `delete`, as a user runs them."""

import os
import pty
import subprocess
from datetime import timedelta

import pytest
import typer

from tensorblame.cli import quantities
from tests.lifecycle.test_prune import STEPS, step_batch
from tests.support import batches
from tests.support.processes import command, query

NO_TERMINAL = {"stdin": subprocess.DEVNULL, "check": False}


@pytest.fixture
def run(shared_server, request):
    name = f"[b]{request.node.name}"
    sent = batches.batch(2, run=name, traces=[batches.trace(0)], **batches.program())
    batches.send(shared_server, sent)
    return name


def test_from_a_server_to_a_database(run, shared_server, sqlite_url, tmp_path):
    file = tmp_path / "my rün.tbrun"
    done = command("export", file, "--run", run, "--server", shared_server)
    assert done.stdout == f"Run {run}: wrote {file.stat().st_size} bytes to {file}.\n"
    assert command("import", file, "--db", sqlite_url).stdout == f"Run {run}: added 1 batch.\n"
    assert query("runs", "--db", sqlite_url)["runs"][0]["traces"] == "1"
    done = command("import", file, "--server", shared_server)
    assert done.stdout == f"Run {run}: added nothing new.\n"

    done = command("export", tmp_path / "traces.PARQUET", "--db", sqlite_url)
    assert done.stderr == "note: 1 batch of events never arrived.\n"
    assert (tmp_path / "traces.PARQUET").read_bytes().startswith(b"PAR1")


def test_delete_asks_first(run, shared_server, shared_client):
    def is_there():
        return run in [each.name for each in shared_client.runs().runs]

    words = ("delete", "--run", run, "--server", shared_server)
    assert "Missing option '--run'" in command("delete", "--yes", **NO_TERMINAL).stderr
    assert "Give --yes" in command(*words, **NO_TERMINAL).stderr
    keyboard, terminal = pty.openpty()
    for answer in (b"\n", b"y\n"):
        assert is_there()
        os.write(keyboard, answer)
        done = command(*words, stdin=terminal, check=False)
        assert done.stderr.startswith("note: The run has not finished.")
        assert f"Delete run {run} and its 1 trace for good?" in done.stderr
    os.close(keyboard)
    os.close(terminal)
    assert f"Deleted run {run}" in done.stdout
    assert not is_there()


def test_prune_by_age_and_by_size(shared_server):
    batches.send(shared_server, *(step_batch(step, run="long") for step in range(STEPS)))
    where = ("--run", "long", "--server", shared_server)
    done = command("prune", "--older-than", "7d", *where)
    assert done.stdout.startswith("Nothing to prune. The log takes ")
    done = command("prune", "--max-size", "1kB", *where)
    assert done.stdout.startswith("Pruned ")
    assert "over 1.0 kB" in done.stderr


def test_ages_and_sizes():
    ages = [quantities.age(text) for text in ("90s", "1.5 min", "0h", "7D", "1w")]
    assert ages == [timedelta(seconds=90)] * 2 + [timedelta(0)] + [timedelta(days=7)] * 2
    sizes = [quantities.size(text) for text in ("0B", "20GB", "20 gb", "1.5KiB", "2TiB")]
    assert sizes == [0, 20 * 10**9, 20 * 10**9, 1536, 2**41]


@pytest.mark.parametrize("text", ["", "7", "6m", "-1d", "-1B", "1,5GB", "1e3d", "9" * 9 + "TB"])
@pytest.mark.parametrize("parse", [quantities.age, quantities.size])
def test_an_unclear_quantity_is_refused(parse, text):
    with pytest.raises(typer.BadParameter, match="such as"):
        parse(text)
