"""Reads a TFRecord file that may still be growing, and may be damaged.

A record is its length (8 bytes), that length's checksum (4), its data, and the data's checksum (4).
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tensorblame.columns.codec import Ints

_HEADER, _FOOTER = 12, 4
# The upper half of a length is zero, and its checksum is not.
_POSSIBLE_HEADER = re.compile(rb"(?=(?s:....)\0\0\0\0(?!\0\0\0\0))")
_SEARCH_BYTES = 1 << 16
_LARGEST_CHECKED = 1 << 26


class Damage(NamedTuple):
    path: Path
    offset: int
    reason: str
    # False if a length was destroyed, so that any number of records may be gone.
    is_one_record: bool = True

    def __str__(self) -> str:
        return f"{self.path}, byte {self.offset:,}: {self.reason}."


@dataclass
class Chunk:
    """Consecutive sound records, and the damage among them."""

    path: Path
    offset: int
    buffer: bytes
    records: list[bytes] = field(default_factory=list)
    # Where each record's data starts in the buffer.
    starts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    damage: list[Damage] = field(default_factory=list)

    def slices(self, starts: Ints, width: int) -> NDArray[np.uint8]:
        """The `width` bytes at each of many places, a row to each."""
        return sliding_window_view(np.frombuffer(self.buffer, np.uint8), width)[starts]

    def offset_of(self, index: int) -> int:
        return self.offset + int(self.starts[index]) - _HEADER

    def reject(self, index: int, reason: str) -> None:
        self.damage.append(Damage(self.path, self.offset_of(index), reason))


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        # Few lengths recur, so each distinct header is verified once.
        self._lengths: dict[bytes, int] = {}

    def read(self, end: int, about: int) -> Chunk | None:
        """About that many bytes of records, none beyond `end`. None if no whole one is left."""
        if end - self.offset < _HEADER:
            return None
        with self.path.open("rb") as file:
            file.seek(self.offset)
            first = _HEADER + (self._length(file.read(_HEADER)) or 0) + _FOOTER
            if first > end - self.offset:
                return None
            file.seek(self.offset)
            buffer = file.read(min(max(about, first), end - self.offset))
            chunk = Chunk(self.path, self.offset, buffer)
            used = self._split(chunk, file, end)
        self.offset += used
        return chunk if used else None

    def unread(self, chunk: Chunk, index: int) -> None:
        """Leaves the latest chunk's records from `index` on to the next `read`."""
        if index < len(chunk.records):
            self.offset = chunk.offset_of(index)
            chunk.damage[:] = [each for each in chunk.damage if each.offset < self.offset]

    def _split(self, chunk: Chunk, file: BinaryIO, file_end: int) -> int:
        """Fills the chunk from its buffer, and returns how many bytes that used."""
        buffer, known, records = chunk.buffer, self._lengths.get, chunk.records
        starts, position, last_end = [], 0, len(buffer) - _FOOTER
        while (start := position + _HEADER) <= len(buffer):
            length = known(buffer[position:start])
            if length is None and (length := self._length(buffer[position:start])) is None:
                damage, resume = self._skip_damage(file, chunk.offset + position, file_end)
                chunk.damage.append(damage)
                position = resume - chunk.offset
                continue
            if (end := start + length) > last_end:
                break
            records.append(buffer[start:end])
            starts.append(start)
            position = end + _FOOTER
        chunk.starts = np.array(starts, np.int64)
        if records:
            _drop_corrupt(chunk)
        return position

    def _length(self, header: bytes) -> int | None:
        if _checksum(header[:8]) != header[8:]:
            return None
        if len(self._lengths) > 1 << 16:
            self._lengths.clear()
        return self._lengths.setdefault(header, int.from_bytes(header[:8], "little"))

    def _skip_damage(self, file: BinaryIO, broken: int, end: int) -> tuple[Damage, int]:
        """What a broken header costs, and where to resume, which may be beyond the chunk."""
        resume = self._next_header(file, broken + 1, end)
        is_one = False
        if _HEADER + _FOOTER <= resume - broken <= _LARGEST_CHECKED:
            file.seek(broken + _HEADER)
            is_one = _checksum(file.read(resume - broken - _HEADER - _FOOTER)) == file.read(_FOOTER)
        reason = f"a record's length fails its checksum, so {resume - broken:,} bytes were skipped"
        return Damage(self.path, broken, reason, is_one), resume

    def _next_header(self, file: BinaryIO, start: int, end: int) -> int:
        for offset in range(start, end, _SEARCH_BYTES):
            file.seek(offset)
            block = file.read(min(_SEARCH_BYTES + _HEADER, end - offset))
            for found in _POSSIBLE_HEADER.finditer(block):
                if self._length(block[found.start() : found.start() + _HEADER]) is not None:
                    return offset + found.start()
        return end


def _drop_corrupt(chunk: Chunk) -> None:
    count = len(chunk.records)
    ends = chunk.starts + np.fromiter(map(len, chunk.records), np.int64, count)
    stored = chunk.slices(ends, _FOOTER).view("<u4").ravel()
    actual = np.fromiter(map(google_crc32c.value, chunk.records), np.int64, count)
    sound = np.equal(_masked(actual), stored)
    if not sound.all():
        for index in np.flatnonzero(~sound).tolist():
            chunk.reject(index, "a record fails its checksum, and was skipped")
        chunk.records[:] = [chunk.records[index] for index in np.flatnonzero(sound)]
        chunk.starts = chunk.starts[sound]


def _masked(crc: int | Ints) -> int | Ints:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return int(_masked(google_crc32c.value(data))).to_bytes(4, "little")
