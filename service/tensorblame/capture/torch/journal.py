"""The traces of the step in progress, and their way out."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorblame.capture.torch.internals import local_shard
from tensorblame.capture.torch.meter import Figures, Meter
from tensorblame.client.outbox import Outbox
from tensorblame.client.tally import GapTally
from tensorblame.columns.codec import UNKNOWN
from tensorblame.columns.traces import Layout, Layouts, Traces, blank_rows, health_from_counts
from tensorblame.v1 import events_pb2 as events

_COLUMNS = ("node", "slot", "time_us", "layout", "size", "role")
# A loop with no optimizer has no step to end it.
_MOST_ROWS, _LONGEST_US = 50_000, 10_000_000
_MOST_LAYOUTS = 4096
_GAP_SECONDS = 1.0
_DISK_IS_SLOW = "Steps were dropped, because the spool's disk could not keep up."


class Traced(NamedTuple):
    """A trace, as the input of later ones."""

    order: int
    node: int
    slot: int
    figures: Figures


UNTRACED = Traced(UNKNOWN, 0, 0, [])

# The values of the columns, the figures, the inputs, and whether the tensor is sparse.
_Entry = tuple[tuple[int, ...], Figures, Sequence[Traced], bool]


class Journal:
    def __init__(self, outbox: Outbox, meter: Meter) -> None:
        self._outbox, self._meter = outbox, meter
        self.step = 0
        self._first_order = 0
        # One append adds a trace, so Ctrl-C cannot leave half of one to spoil the rest.
        self._entries: list[_Entry] = []
        # By order.
        self.norms: dict[int, float] = {}
        self._layouts = Layouts()
        self._layout_cache: dict[tuple[Any, ...], tuple[int, int]] = {}
        self._gaps = GapTally()
        self._gaps_sent = time.monotonic()
        self._noted: set[str] = set()

    @property
    def is_overdue(self) -> bool:
        entries = self._entries
        return len(entries) > _MOST_ROWS or (
            bool(entries) and entries[-1][0][2] - entries[0][0][2] > _LONGEST_US
        )

    def add(
        self,
        node: int,
        slot: int,
        tensor: torch.Tensor,
        figures: Figures,
        inputs: Sequence[Traced],
        role: int = events.ROLE_UNSPECIFIED,
    ) -> Traced:
        tensor = local_shard(tensor)
        key = (tensor.dtype, None if tensor.is_nested else tensor.shape, tensor.device)
        layout, size = self._layout_cache.get(key) or self._add_layout(key)
        order = self._first_order + len(self._entries)
        row = (node, slot, time.time_ns() // 1000, layout, size, role)
        self._entries.append((row, figures, tuple(inputs), tensor.layout is not torch.strided))
        return tuple.__new__(Traced, (order, node, slot, figures))  # Skips a Python call.

    def note(self, kind: events.GapKind.ValueType, detail: str) -> None:
        """Counts a gap, at most once to a step."""
        if detail not in self._noted:
            self._noted.add(detail)
            self._gaps.note(kind, detail, self.step)

    def begin(self, step: int) -> None:
        self.step = step
        self._noted.clear()

    def publish(self, is_last: bool = False) -> None:
        """Fetches the figures, the one sync of a step, and hands the traces to the outbox."""
        self._meter.fetch()
        traces = self._take()
        is_urgent = is_last or bool(traces.non_finite.any())
        if self._outbox.is_backed_up and not is_last:
            self.note(events.GAP_KIND_DROPPED, _DISK_IS_SLOW)
            return
        if is_urgent or time.monotonic() > self._gaps_sent + _GAP_SECONDS:
            self._gaps_sent = time.monotonic()
            for gap in self._gaps.take():
                self._outbox.add(gap)
        if len(traces):
            self._outbox.add_traces(traces)

    def _take(self) -> Traces:
        entries, norms, first_order = self._entries, self.norms, self._first_order
        self._entries, self.norms, self._first_order = [], {}, first_order + len(entries)
        values, figures, inputs, are_sparse = zip(*entries, strict=True) if entries else [()] * 4
        sparse = np.array(are_sparse, np.bool_)

        rows = blank_rows(len(entries))
        rows["order"], rows["step"] = np.arange(first_order, self._first_order), self.step
        rows["input_count"] = list(map(len, inputs))
        columns = np.array(values, np.int64).reshape(-1, len(_COLUMNS)).T
        for name, column in zip(_COLUMNS, columns, strict=True):
            rows[name] = column
        rows["min"], rows["max"], *counts, counted = np.array(figures, float).reshape(-1, 6).T
        # An expanded view repeats each of the elements that were counted.
        repeats = np.maximum(rows["size"] // counted, 1)
        repeats[sparse] = 1
        for name, count in zip(("nan", "negative_inf", "positive_inf"), counts, strict=True):
            rows[name] = np.where(count > 0, count * repeats, count)
        health_from_counts(rows)
        # Complex numbers have no order, and a sparse tensor's values leave out its zeros.
        are_complex = np.array(["complex" in layout.dtype for layout in self._layouts], np.bool_)
        rangeless = are_complex[rows["layout"]] | sparse
        rows["min"][rangeless] = rows["max"][rangeless] = np.nan
        rows["norm"][np.fromiter(norms, np.int64) - first_order] = list(norms.values())

        orders = np.array([traced.order for each in inputs for traced in each], np.int64)
        traces = Traces(rows, list(self._layouts), orders)
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts, self._layout_cache = Layouts(), {}
        return traces

    def _add_layout(self, key: tuple[Any, ...]) -> tuple[int, int]:
        dtype, shape, device = key
        dims = None if shape is None else tuple(map(int, shape))
        layout = Layout(str(dtype).removeprefix("torch."), dims, str(device))
        found = self._layouts[layout], UNKNOWN if dims is None else math.prod(dims)
        self._layout_cache[key] = found
        return found
