"""Keeps a dump's use of the disk bounded, while TensorFlow goes on appending to it."""

import logging
import mmap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

logger = logging.getLogger("tensorblame")

_WORTH_FREEING = 1 << 20


class Scratch:
    def __init__(self) -> None:
        self._freed: dict[Path, int] = defaultdict(int)
        self._can_free = True

    def free(self, read: Mapping[Path, int]) -> None:
        """Gives back the blocks of each file up to an offset. The file keeps its length."""
        for path, offset in read.items():
            start = self._freed[path]
            length = (offset - start) // _WORTH_FREEING * _WORTH_FREEING
            if length > 0 and self._can_free:
                self._punch(path, start, length)
                self._freed[path] += length

    def _punch(self, path: Path, start: int, length: int) -> None:
        try:
            with path.open("r+b") as file, mmap.mmap(file.fileno(), length, offset=start) as part:
                part.madvise(mmap.MADV_REMOVE)
        except (OSError, AttributeError):  # Only Linux has it, and not on every file system.
            self._can_free = False
            logger.warning(
                "tensorblame: the disk that TensorFlow's dump uses cannot be bounded in %s. "
                "It grows by about 250 bytes a trace until the process ends. TMPDIR moves it.",
                path.parent,
            )
