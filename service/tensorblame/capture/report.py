"""Fetches a run's `why` report for the training process that it is about."""

import os
import subprocess
import sys

from tensorblame.capture.settings import Settings

_SECONDS = 120


def why_report(settings: Settings) -> str:
    """From the command, which keeps gRPC and rendering out of this process."""
    target = {"TENSORBLAME_DB": settings.db or "", "TENSORBLAME_SERVER": settings.server or ""}
    words = [sys.executable, "-P", "-m", "tensorblame", "why", f"--run={settings.run}"]
    headline = f"A NaN or an infinity did damage in run {settings.run}."
    try:
        done = subprocess.run(
            words,
            env={**os.environ, **target, "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return f"{headline} `tensorblame why` names the line."
    return f"{headline}\n\n{done.stdout}{done.stderr}".rstrip()
