"""Finds the six files that each process writes."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from tensorblame.ids import stable_id
from tensorblame.text import storable
from tensorblame.tfdbg.records import Chunk, RecordFile
from tensorblame.tfdbg.v2 import dump_pb2 as dump
from tensorblame.v1 import events_pb2 as events

# Each may refer to those before it.
KINDS = (
    "metadata",
    "source_files",
    "stack_frames",
    "graphs",
    "execution",
    "graph_execution_traces",
)
DEEPEST_FOLDER = 4

_NAME = re.compile(rf"(tfdbg_events\.(\d{{1,11}})\.(.*))\.({'|'.join(KINDS)})")


@dataclass(frozen=True)
class FileSet:
    folder: Path
    prefix: str
    started: int
    host: str

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.prefix}.{kind}"

    def sizes(self) -> dict[str, int]:
        """Of the files that exist. Taken last to first, so that none refers beyond another's."""
        paths = {kind: self.path(kind) for kind in reversed(KINDS)}
        return {kind: path.stat().st_size for kind, path in paths.items() if path.is_file()}

    def metadata(self) -> dump.Metadata | None:
        size = self.sizes().get("metadata", 0)
        chunk = RecordFile(self.path("metadata")).read(size, about=1 << 16)
        return next((event.metadata for _, event in parsed(chunk)), None) if chunk else None

    def writer(self, root: Path, rank: int) -> events.WriterInfo:
        """The same writer wherever the files are moved, so that no import doubles another."""
        metadata = self.metadata() or dump.Metadata()
        return events.WriterInfo(
            id=stable_id(self.prefix, metadata.run_id) if metadata.run_id else self.place_id(root),
            host=storable(self.host),
            rank=rank,
            framework=storable(f"tensorflow {metadata.tensorflow_version}".strip()),
        )

    def place_id(self, root: Path) -> int:
        """The id of a writer whose metadata is lost."""
        return stable_id(self.prefix, str(self.folder.relative_to(root)))


def find_file_sets(root: Path) -> list[FileSet]:
    """In the order of their paths, with worker_2 before worker_10."""
    found, visited = set(), set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        is_deepest = len(Path(folder).relative_to(root).parts) >= DEEPEST_FOLDER
        subfolders[:] = [] if is_deepest else sorted(subfolders)
        for match in filter(None, map(_NAME.fullmatch, names)):
            found.add(FileSet(Path(folder), match[1], int(match[2]), match[3]))
    return sorted(found, key=lambda each: re.sub(r"\d+", _padded, str(each.folder / each.prefix)))


def parsed(chunk: Chunk) -> Iterator[tuple[int, dump.Event]]:
    """Each record that parses, with its index."""
    for index in range(len(chunk.records)):
        if (event := parse(chunk, index)) is not None:
            yield index, event


def parse(chunk: Chunk, index: int) -> dump.Event | None:
    try:
        return dump.Event.FromString(chunk.records[index])
    except DecodeError:
        chunk.reject(index, "a record is not a debug event, and was skipped")
        return None


def _padded(digits: re.Match[str]) -> str:
    return digits[0].zfill(20)
