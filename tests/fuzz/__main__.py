"""Fuzzes one parser: `python -m tests.fuzz TARGET [LIBFUZZER FLAGS]`. See docs/testing.md."""

import importlib
import os
import resource
import sys
import warnings

import atheris

from tests.fuzz.choices import Choices

MEMORY_BYTES = 1 << 30
# libFuzzer's own bound reads a peak that a process inherits from its parent.
FLAGS = ["-rss_limit_mb=0", "-timeout=60", "-max_len=2048", "-len_control=0"]

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or its threads' buffers would count against the cap.
resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
with atheris.instrument_imports(include=["tensorblame", "tests"]):
    target = importlib.import_module(f"tests.fuzz.targets.{sys.argv[1]}")
warnings.simplefilter("error", RuntimeWarning)  # NumPy's word for an overflow.
atheris.Setup([sys.argv[0], *FLAGS, *sys.argv[2:]], lambda data: target.check(Choices(data)))
atheris.Fuzz()
