"""What is recorded only on request: per-op times, and tensors' elements."""

import re
import time
from typing import Any

import numpy as np
import torch

from tensorblame import limits
from tensorblame.capture.settings import Settings
from tensorblame.capture.torch.journal import Journal, Traced
from tensorblame.capture.torch.memory import readable
from tensorblame.client.draft import value_event
from tensorblame.client.outbox import Outbox
from tensorblame.columns import executions
from tensorblame.v1 import events_pb2 as events

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Stopwatch:
    """A GPU runs an op after its call has returned, so there events time the kernel."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._laps: list[tuple[int, int, int, Any]] = []

    def time(self, node: int, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        on_gpu = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
        marks = [torch.Event("cuda", enable_timing=True) for _ in range(2 * on_gpu)]
        if marks:
            marks[0].record()
        began = time.perf_counter_ns()
        result = op(*args, **kwargs)
        elapsed = time.perf_counter_ns() - began
        if marks:
            marks[1].record()
        self._laps.append((node, time.time_ns() // 1000, elapsed, marks))
        return result

    def publish(self, step: int) -> None:
        rows = []
        for node, time_us, call_ns, marks in self._laps:
            op_ns = call_ns
            if marks:
                marks[1].synchronize()
                op_ns = round(marks[0].elapsed_time(marks[1]) * 1e6)
            rows.append((node, step, time_us, op_ns, max(op_ns, call_ns)))
        self._laps.clear()
        if rows and not self._outbox.is_backed_up:
            self._outbox.add_executions(np.array(rows, executions.ROW))


class Values:
    """Copies wait on their device until the step ends."""

    def __init__(self, settings: Settings, journal: Journal, outbox: Outbox) -> None:
        self._journal, self._outbox = journal, outbox
        self.pattern = re.compile(settings.values) if settings.values is not None else None
        self._room = settings.value_bytes
        self._copies: dict[int, torch.Tensor] = {}

    def keep_if_selected(self, name: str, traced: Traced, tensor: torch.Tensor) -> None:
        is_selected = self.pattern and self.pattern.search(name) and tensor.layout is torch.strided
        if is_selected and (memory := readable(tensor)) is not None:
            self.keep(traced, memory)

    def fits(self, tensor: torch.Tensor) -> bool:
        return _stored_bytes(tensor) <= min(self._room, limits.VALUE_BYTES - 1024)

    def keep(self, traced: Traced, tensor: torch.Tensor) -> None:
        if traced.order < 0 or traced.order in self._copies:
            return
        if self.fits(tensor):
            self._room -= _stored_bytes(tensor)
            self._copies[traced.order] = tensor.detach().clone()
        else:
            self._journal.note(
                events.GAP_KIND_DROPPED,
                "Values were left out, being over 32 MiB each or over value_bytes in all.",
            )

    def publish(self, step: int) -> None:
        copies, self._copies = self._copies, {}
        for order, copy in copies.items():
            if self._outbox.is_backed_up:
                self._journal.note(
                    events.GAP_KIND_DROPPED, "Values were dropped: the disk was slow."
                )
                return
            array = (copy.float() if _is_widened(copy) else copy).numpy(force=True)
            self._outbox.add(value_event(order, array, step))


def _is_widened(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS


def _stored_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * (4 if _is_widened(tensor) else tensor.element_size())
