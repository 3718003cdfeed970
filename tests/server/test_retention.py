"""`serve --keep-for` and `--keep-bytes`."""

import logging
import signal
import subprocess
from datetime import timedelta

import pytest

from tensorblame import UnavailableError
from tensorblame.server import retention
from tests.lifecycle.test_prune import record, whole_steps
from tests.support.processes import COMMAND, wait_until


@pytest.mark.parametrize("bound", [("--keep-for", "0s"), ("--keep-bytes", "1kB")])
def test_a_server_prunes_at_its_start(bound, lite, sqlite_url):
    record(lite, range(50))
    words = [*COMMAND, "serve", "--db", sqlite_url, "--listen", "127.0.0.1:0", *bound]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Pruned 30 traces." in process.stderr.readline()
            if bound[0] == "--keep-bytes":
                assert "no more can be pruned" in process.stderr.readline()
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert whole_steps(lite) == [0, 1, 2, *range(9, 50)]


def test_it_outlasts_failures_and_prunes_what_comes_later(lite, monkeypatch, caplog):
    failures, prune = [UnavailableError("It is away."), ZeroDivisionError()], retention.prune

    def failing(*given, **named):
        if failures:
            raise failures.pop()
        return prune(*given, **named)

    monkeypatch.setattr(retention, "prune", failing)
    monkeypatch.setattr(retention, "_PERIOD_SECONDS", 0.05)
    with retention.retaining(lite, timedelta(0), None):
        wait_until(lambda: not failures)
        record(lite, range(50))
        wait_until(lambda: whole_steps(lite) == [0, 1, 2, *range(9, 50)])
    assert [each.levelno for each in caplog.records[:2]] == [logging.ERROR, logging.WARNING]


def test_what_is_within_both_bounds_stays(lite, monkeypatch):
    record(lite, range(50))
    passes, prune = [], retention.prune
    monkeypatch.setattr(
        retention,
        "prune",
        lambda *given, **named: passes.append(each := prune(*given, **named)) or each,
    )
    with retention.retaining(lite, timedelta(hours=1), 10**9):
        wait_until(lambda: passes)
    assert whole_steps(lite) == list(range(50))
