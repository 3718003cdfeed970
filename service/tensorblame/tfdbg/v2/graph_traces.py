"""Traces of graph tensors: nearly all of a dump, so they are sliced and not parsed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorblame.client.draft import Event
from tensorblame.columns.codec import Ints
from tensorblame.columns.traces import Layouts, Traces, blank_rows
from tensorblame.tfdbg.records import Chunk
from tensorblame.tfdbg.v2 import dump_pb2 as dump
from tensorblame.tfdbg.v2.file_set import parse
from tensorblame.tfdbg.v2.graphs import Graphs, node_id
from tensorblame.tfdbg.v2.payloads import SUMMARIES, Payloads, microseconds, on_device
from tensorblame.tfdbg.v2.steps import GraphSteps
from tensorblame.v1 import events_pb2 as events

# A record starts with the tag of its time, then that time's 8 bytes.
_TIME_TAG, _AFTER_TIME = 0x09, 9
_UNPARSEABLE = -1
_IRREGULAR = -1


class _Form(NamedTuple):
    """All that the records of one tensor have in common."""

    graph: str
    node: int
    slot: int
    device: str
    mode: int
    # Where in the record the summary starts. _IRREGULAR if the record has to be parsed.
    payload_at: int


class GraphTraces:
    """Records of one tensor differ only in time and payload, so the rest is a key to their form."""

    def __init__(self, graphs: Graphs, emit: Callable[[Event], None]) -> None:
        self._graphs, self._emit = graphs, emit
        self._forms: dict[_Form, int] = {}
        self._form_by_key: dict[bytes, int] = {}
        self._payload_by_length: dict[int, tuple[int, int]] = {}
        self._steps = GraphSteps()
        self.count = 0
        self.first_us = 0

    @property
    def graphs_traced(self) -> set[str]:
        return {form.graph for form in self._forms}

    def read(self, chunk: Chunk) -> Traces:
        irregular: dict[int, dump.Event] = {}
        form = np.array(self._recognise(chunk, irregular), np.int64)
        kept = form != _UNPARSEABLE
        row_of = np.cumsum(kept) - 1
        form, starts = form[kept], chunk.starts[kept]
        rows, layouts = blank_rows(len(form)), Layouts()
        if not len(form):
            return Traces(rows)

        def column(of: Callable[[_Form], int]) -> Ints:
            values: Ints = np.array([of(each) for each in self._forms], np.int64)[form]
            return values

        rows["node"], rows["slot"] = column(lambda f: f.node), column(lambda f: f.slot)
        devices = {name: on_device(layouts, name) for name in {f.device for f in self._forms}}
        rows["layout"] = column(lambda f: devices[f.device])
        # Eager traces take the odd orders, so neither file's numbering depends on the other.
        rows["order"] = 2 * np.arange(self.count, self.count + len(rows))
        if training := set(filter(self._graphs.is_training_step, self.graphs_traced)):
            rows["step"] = self._steps.assign(
                form,
                column(lambda f: f.graph in training) > 0,
                column(lambda f: self._graphs.only_runs_forward(f.graph)) > 0,
            )

        payload_at, mode = column(lambda f: f.payload_at), column(lambda f: f.mode)
        regular = payload_at != _IRREGULAR
        seconds = np.empty(len(rows))
        seconds[regular] = chunk.slices(starts[regular] + 1, 8).view("<f8").ravel()
        payloads = Payloads(rows, layouts, self._emit)
        for summary_mode, meanings in SUMMARIES.items():
            if len(at := np.flatnonzero(regular & (mode == summary_mode))):
                vectors = chunk.slices(starts[at] + payload_at[at], 8 * len(meanings)).view("<f8")
                payloads.add_summaries(
                    at if len(at) < len(rows) else slice(None), summary_mode, vectors
                )
        for index, event in irregular.items():
            seconds[row_of[index]] = event.wall_time
            payloads.add(row_of[index], event.graph_trace.mode, event.graph_trace.payload)
        payloads.finish()
        role = column(lambda f: self._graphs.role(f.graph, f.node, f.slot))
        rows["role"] = np.where((role == events.ROLE_LOSS) & (rows["size"] > 1), 0, role)
        rows["time_us"] = microseconds(seconds)

        self.first_us = self.first_us or int(rows["time_us"][0])
        self.count += len(rows)
        return Traces(rows, list(layouts))

    def _recognise(self, chunk: Chunk, irregular: dict[int, dump.Event]) -> list[int]:
        forms: list[int] = []
        payload_of, form_of = self._payload_by_length.get, self._form_by_key.get
        for record in chunk.records:
            payload = payload_of(len(record))
            form = (
                form_of(record[_AFTER_TIME : payload[0]] + record[payload[1] :])
                if payload
                else None
            )
            forms.append(self._learn(chunk, len(forms), irregular) if form is None else form)
        return forms

    def _learn(self, chunk: Chunk, index: int, irregular: dict[int, dump.Event]) -> int:
        if (event := parse(chunk, index)) is None:
            return _UNPARSEABLE
        if not event.HasField("graph_trace") or event.graph_trace.slot < 0:
            chunk.reject(index, "a record is not a trace, and was skipped")
            return _UNPARSEABLE
        record, trace = chunk.records[index], event.graph_trace
        at = _payload_place(record, trace)
        node = node_id(trace.graph_id, trace.op_name)
        form = _Form(trace.graph_id, node, trace.slot, trace.device, trace.mode, at)
        number = self._forms.setdefault(form, len(self._forms))
        if at == _IRREGULAR:
            irregular[index] = event
        else:
            end = at + len(trace.payload.content)
            self._payload_by_length[len(record)] = at, end
            self._form_by_key[record[_AFTER_TIME:at] + record[end:]] = number
        return number


def _payload_place(record: bytes, trace: dump.GraphTrace) -> int:
    content = trace.payload.content
    if record[0] != _TIME_TAG:
        return _IRREGULAR
    if trace.mode == dump.MODE_NO_TENSOR and not content:
        return len(record)
    if trace.mode in SUMMARIES and len(content) == 8 * len(SUMMARIES[trace.mode]):
        # With its tag and length before it, since a run of zeros alone could match one byte off.
        found = record.rfind(bytes([0x22, len(content)]) + content, _AFTER_TIME)
        return found + 2 if found >= 0 else _IRREGULAR
    return _IRREGULAR
