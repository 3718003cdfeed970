"""Compares `tensorblame import` with TensorFlow's DebugDataReader on one large dump.

Usage: python import_dump.py [FOLDER] [--repeats N]

With no folder, it makes a dump of over 750,000 traces. It exits 1 if the import misses a target.
"""

import argparse
import contextlib
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

STEPS = 500
MB = 1e6
TARGET_MEMORY, TARGET_DISK_SHARE = 300 * MB, 0.1
COMMAND = [sys.executable, "-m", "tensorblame"]

# It times itself, so that TensorFlow's seconds of start-up are not counted against it.
READER = """
import json, sys, time
from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

start = time.perf_counter()
reader = debug_events_reader.DebugDataReader(sys.argv[1])
if sys.argv[2] == "monitor":
    debug_events_monitors.InfNanMonitor(reader)
reader.update()
seconds = time.perf_counter() - start
print(json.dumps({"seconds": seconds, "traces": reader.num_graph_execution_traces()}))
"""


class Cost(NamedTuple):
    seconds: float
    memory: int
    output: str


def measure(words: Sequence[object]) -> Cost:
    """A command's time, and the peak resident memory of each of its processes, added up."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        parent = psutil.Popen(list(map(str, words)), stdout=output, stderr=errors)
        while parent.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for process in (parent, *parent.children(recursive=True)):
                    peaks[process.pid] = max(peaks.get(process.pid, 0), peak_memory(process))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if parent.returncode:
            sys.exit(errors.read())
        return Cost(seconds, sum(peaks.values()), output.read())


def peak_memory(process: psutil.Process) -> int:
    """Linux keeps the true peak. Elsewhere, samples have to do."""
    if sys.platform == "linux":
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return process.memory_info().rss


def read_with_tensorflow(dump: Path, how: str) -> Cost:
    cost = measure([sys.executable, "-c", READER, dump, how])
    return cost._replace(seconds=json.loads(cost.output)["seconds"])


def typical(costs: Sequence[Cost]) -> Cost:
    seconds = statistics.median(cost.seconds for cost in costs)
    return Cost(seconds, max(cost.memory for cost in costs), costs[0].output)


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def hardware() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].split("\n")[0]
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"tensorblame {metadata.version('tensorblame')}, load {os.getloadavg()[0]:.1f}"
    )


def compare(dump: Path, scratch: Path, repeats: int) -> bool:
    print(hardware())
    imports, answers, indexes = [], [], []
    for _ in range(repeats):  # In turn, so that a busy moment costs both sides alike.
        store = Path(tempfile.mkdtemp(dir=scratch))
        db = ["--db", f"sqlite:///{store}/runs.db"]
        imports.append(measure([*COMMAND, "import", dump, *db]))
        answers.append(measure([*COMMAND, "sources", *db]))
        indexes.append(read_with_tensorflow(dump, "index"))
    ours, index = typical(imports), typical(indexes)
    costs = {
        "tensorblame import, whole command": ours,
        "DebugDataReader, index only": index,
        "DebugDataReader with InfNanMonitor, once": read_with_tensorflow(dump, "monitor"),
    }

    (run,) = json.loads(measure([*COMMAND, "runs", "--json", *db]).output)["runs"]
    graph_traces = json.loads(index.output)["traces"]
    print(f"{graph_traces:,} graph traces; {int(run['traces']):,} stored, with the eager ones.")
    print(f"\n{f'Median of {repeats}':<42}{'seconds':>8}{'vs ours':>8}{'peak MB':>9}{'vs ours':>8}")
    for name, cost in costs.items():
        print(
            f"{name:<42}{cost.seconds:8.2f}{cost.seconds / ours.seconds:8.1f}"
            f"{cost.memory / MB:9.0f}{cost.memory / ours.memory:8.1f}"
        )
    print("\nOur figures include start-up and the private server. TensorFlow's times exclude its")
    print("start-up, and its memory includes it.")
    share = size(store) / size(dump)
    print(f"Disk: {size(store) / MB:.1f} MB, 1/{1 / share:.0f} of {size(dump) / MB:.0f} MB.")
    print(f"First answer (`tensorblame sources`, from cold): {typical(answers).seconds:.2f} s.")

    targets = {
        "every trace is stored": int(run["traces"]) >= graph_traces,
        "at least as fast as the index": ours.seconds <= index.seconds,
        "under 300 MB": ours.memory < TARGET_MEMORY,
        "a tenth of the size or less": share <= TARGET_DISK_SHARE,
    }
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a dump of one process")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dump = options.folder or Path(scratch) / "dump"
        if not options.folder:
            print(f"Training for {STEPS} steps to make the dump.", flush=True)
            measure([sys.executable, Path(__file__).with_name("keras_transformer.py"), dump, STEPS])
        return not compare(dump, Path(scratch), options.repeats)


if __name__ == "__main__":
    sys.exit(main())
