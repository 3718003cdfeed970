"""Knows which trace holds the present contents of any tensor.

Records are kept by storage, so views and writes in place need no special case, and weakly, so no
tensor is kept alive.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorblame.capture.torch.journal import UNTRACED, Traced
from tensorblame.capture.torch.memory import Extent, extent
from tensorblame.capture.torch.meter import UNMEASURED, Figures

# The op types of traces that no op made. Each is the measure of a tensor as an op found it.
INPUT = "input"  # From outside the trace.
UNOBSERVED = "unobserved"  # From an op that was filtered out or compiled.
READ = "read"  # Part of what one op wrote, or what several did.

# Makes such a trace, from its op type, the tensor, the writes that it holds, and any known figures.
Observe = Callable[[str, torch.Tensor, Sequence[Traced], Figures | None], Traced]

_MOST_WRITES, _MOST_VIEWS = 1024, 4096


class _Contents:
    __slots__ = ("epoch", "is_blank", "is_shared", "origin", "traces", "writes")

    def __init__(self, epoch: int, origin: str) -> None:
        self.epoch, self.origin = epoch, origin
        self.writes: dict[Extent, Traced] = {}
        # Figures that still hold: by a tensor's exact form, and by the extent that it fills.
        self.traces: dict[Any, Traced] = {}
        # It was allocated uninitialised, and no one write has filled it.
        self.is_blank = False
        # NumPy or another process may write to it.
        self.is_shared = False

    def under(self, span: Extent) -> list[tuple[Extent, Traced]]:
        """The writes that may still show in a span, oldest first."""
        found, covered = [], 0
        for at, by in reversed(self.writes.items()):
            if at.start < span.end and span.start < at.end:
                found.append((at, by))
                if at.used == at.end - at.start:
                    covered += min(at.end, span.end) - max(at.start, span.start)
                if covered >= span.end - span.start and _are_apart(found):
                    break
        return found[::-1]


def _are_apart(writes: list[tuple[Extent, Traced]]) -> bool:
    spans = sorted(at for at, _ in writes)
    return all(left.end <= right.start for left, right in itertools.pairwise(spans))


class Lineage:
    """Every tensor given to it is one that `readable` gave."""

    def __init__(self) -> None:
        self._contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._epoch = self._trusted_from = 0
        self.unknown_origin = INPUT

    def next_step(self) -> None:
        """Shared memory will be measured again."""
        self._epoch += 1
        self.unknown_origin = INPUT

    def distrust(self) -> None:
        """Code that we cannot see may write anywhere, so all will be measured again."""
        self._epoch += 1
        self._trusted_from = self._epoch
        self.unknown_origin = UNOBSERVED

    def clear(self) -> None:
        self._contents.clear()

    def known(self, tensor: torch.Tensor) -> Traced | None:
        """The trace of exactly these elements, if there is one."""
        return self._of(tensor).traces.get(_form(tensor))

    def read(self, tensor: torch.Tensor, observe: Observe) -> Traced:
        """Makes the trace of elements that are not `known`."""
        contents, span = self._of(tensor), extent(tensor)
        if same := contents.traces.get((span, tensor.dtype)):  # In another shape.
            traced = observe(READ, tensor, [same], same.figures)
        else:
            writes = contents.under(span)
            is_garbage = contents.is_blank and sum(at.used for at, _ in writes) < span.used
            # A sharded model frees the memory behind tensors that still exist.
            if is_garbage or span.end > tensor.untyped_storage().nbytes():
                return UNTRACED
            sources = [] if contents.is_shared else [by for _, by in writes]
            traced = observe(READ if sources else contents.origin, tensor, sources, None)
        self._remember(contents, tensor, span, traced)
        return traced

    def peek(self, tensor: torch.Tensor) -> tuple[Traced | None, list[Traced]]:
        """With no measuring: the trace of these elements, if any, and the writes in them."""
        contents, span = self._of(tensor), extent(tensor)
        if traced := contents.traces.get((span, tensor.dtype)):
            return traced, [traced]
        return None, [by for _, by in contents.under(span)]

    def alias(self, tensor: torch.Tensor, traced: Traced) -> None:
        """A view's trace, which later readers of that view will name."""
        traces = self._of(tensor).traces
        if len(traces) < _MOST_VIEWS:
            traces[_form(tensor)] = traced

    def write(self, tensor: torch.Tensor, traced: Traced, is_shared: bool = False) -> None:
        contents, span = self._of(tensor), extent(tensor)
        contents.traces.clear()
        contents.is_shared = is_shared
        if span.used >= tensor.untyped_storage().nbytes():
            contents.writes.clear()
            contents.is_blank = False
            contents.origin = INPUT
        elif len(contents.writes) >= _MOST_WRITES:
            del contents.writes[next(iter(contents.writes))]
        contents.writes.pop(span, None)
        contents.writes[span] = traced
        if traced.figures is not UNMEASURED:
            self._remember(contents, tensor, span, traced)

    def allocate(self, tensor: torch.Tensor) -> None:
        contents = self._of(tensor)
        contents.is_blank, contents.is_shared = True, False

    def write_unobserved(self, tensor: torch.Tensor) -> None:
        self._contents[tensor.untyped_storage()] = _Contents(self._epoch, UNOBSERVED)

    def doubt(self, tensor: torch.Tensor) -> None:
        """It has changed behind our back."""
        contents = self._of(tensor)
        contents.traces.clear()
        contents.is_shared = True

    def _of(self, tensor: torch.Tensor) -> _Contents:
        storage = tensor.untyped_storage()
        if (contents := self._contents.get(storage)) is None:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            origin = INPUT if is_parameter else self.unknown_origin
            contents = self._contents[storage] = _Contents(self._epoch, origin)
            contents.is_shared = tensor.is_cpu and not is_parameter
        elif contents.epoch != self._epoch:
            if contents.is_shared or contents.epoch < self._trusted_from:
                contents.traces.clear()
            if contents.epoch < self._trusted_from:
                contents.is_blank = False
            contents.epoch = self._epoch
        return contents

    def _remember(
        self, contents: _Contents, tensor: torch.Tensor, span: Extent, by: Traced
    ) -> None:
        if len(contents.traces) >= _MOST_VIEWS:
            contents.traces.clear()
        contents.traces[_form(tensor)] = by
        if span.used == span.end - span.start:
            contents.traces[span, tensor.dtype] = by


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
