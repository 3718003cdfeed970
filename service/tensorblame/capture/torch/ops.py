"""Records each op: its node, the traces that it read, and a trace of each tensor that it wrote."""

import contextlib
import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from tensorblame.capture.settings import Settings
from tensorblame.capture.torch import internals
from tensorblame.capture.torch.journal import Traced
from tensorblame.capture.torch.memory import readable
from tensorblame.capture.torch.meter import UNMEASURED, is_bad
from tensorblame.capture.torch.nodes import Node, Place
from tensorblame.capture.torch.op_info import Kind, OpInfo, op_info, pick, tensors_in
from tensorblame.capture.torch.recorder import Recorder
from tensorblame.v1 import events_pb2 as events

COMPILED = (
    "Ops inside compiled code or a CUDA graph were not observed. Wrap the step in `tracer.guard` "
    "to replay a bad one eagerly, or set TORCHDYNAMO_DISABLE=1."
)
_FILTERED = "Ops outside the `modules` and `ops` filters were not traced."
_SCALARS = (bool, int, float, str, torch.dtype)

# A tensor, and its place in its list if it is in one.
Found = tuple[torch.Tensor, int | None]


class CollectiveInReplayError(Exception):
    """Other ranks are not replaying, so the op would wait for ever or take their next message."""


@dataclass(slots=True)
class _Call:
    info: OpInfo
    node: Node
    read: list[Found]
    inputs: list[Traced]
    # Copies of the inputs that the op overwrites, in case it turns out to be a fault.
    saved: dict[int, torch.Tensor]


class Ops:
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._recorder = recorder
        self._modules = re.compile(settings.modules) if settings.modules else None
        self._op_types = re.compile(settings.ops) if settings.ops else None
        self._keeps_faults = settings.fault_values
        self._faults_kept: set[Node] = set()
        self.is_active = True
        # During a replay, what is to be undone after it.
        self.replay: contextlib.ExitStack | None = None

    @property
    def is_replaying(self) -> bool:
        return self.replay is not None

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if not self.is_active or (info := op_info(op)).kind is Kind.IGNORED:
            return op(*args, **kwargs)
        if internals.modes_beneath():  # Our ops must not end up in an exported graph.
            recorder.lineage.distrust()
            return op(*args, **kwargs)
        if self.replay is not None:
            if info.kind is Kind.COLLECTIVE:
                raise CollectiveInReplayError(info.name)
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, torch.Generator):
                    self.replay.callback(argument.set_state, argument.get_state())

        call = None
        with recorder.lock:
            try:
                frame = sys._getframe(internals.HANDLER_FRAMES).f_back
                if place := self._place(frame, info):
                    call = self._before(place, info, args, kwargs)
            except Exception as error:
                recorder.failed(info.name, error)
        if call and recorder.stopwatch:
            result = recorder.stopwatch.time(call.node.id, op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        with recorder.lock:
            try:
                outputs = _outputs(info, args, kwargs, result)
                if call:
                    self._after(call, outputs, args, kwargs)
                elif info.kind is not Kind.VIEW:
                    self._pass_over(outputs)
            except Exception as error:
                recorder.failed(info.name, error)
        return result

    def _place(self, frame: Any, info: OpInfo) -> Place | None:
        """None for an op that is not to be traced."""
        journal = self._recorder.journal
        # A kernel of ours must not become part of the user's CUDA graph.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        place = None if is_capturing else self._recorder.places.of_op(frame)
        if place is None:
            journal.note(events.GAP_KIND_HIDDEN, COMPILED)
            self._recorder.lineage.distrust()
        elif (self._modules and not self._modules.search(place.site.module)) or (
            self._op_types and not self._op_types.search(info.name)
        ):
            journal.note(events.GAP_KIND_SKIPPED, _FILTERED)
            return None
        return place

    def _before(
        self, place: Place, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        recorder = self._recorder
        given = (*args, *kwargs.values()) if info.reads is None else pick(info.reads, args, kwargs)
        read = tensors_in(given)
        inputs: list[Traced] = []
        if info.kind is Kind.COMPUTE:
            inputs = [recorder.read(tensor, place) for tensor, _ in read]
        elif info.kind is Kind.COLLECTIVE:
            # Some of its arguments are only room for the result, so none is measured.
            for tensor, _ in read:
                if (memory := readable(tensor)) is not None:
                    inputs += recorder.lineage.peek(memory)[1]

        has_autograd = torch.is_grad_enabled()
        node = recorder.nodes.next(
            place,
            info.name,
            variant=_constant(info, args, kwargs) if info.is_fill else "",
            # Without autograd nothing marks the end of a pass, as in an evaluation loop.
            counted=has_autograd or place.phase != events.PHASE_FORWARD,
        )
        recorder.places.ran(node, has_autograd and any(tensor.requires_grad for tensor, _ in read))
        saved = {}
        if self._keeps_faults and info.kind is Kind.COMPUTE:
            for tensor, _ in tensors_in(pick(info.writes, args, kwargs)):
                if (memory := readable(tensor)) is not None and recorder.values.fits(memory):
                    saved[id(tensor)] = memory.clone()
        return _Call(info, node, read, inputs, saved)

    def _after(
        self, call: _Call, outputs: list[Found], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        recorder, info, node = self._recorder, call.info, call.node
        by_index = _inputs_by_index(call) if info.is_listwise else None
        for slot, (tensor, index) in enumerate(outputs):
            memory = readable(tensor)
            figures, inputs = UNMEASURED, call.inputs
            if info.kind is Kind.VIEW and memory is not None:
                same, inputs = recorder.lineage.peek(memory)
                figures = same.figures if same else UNMEASURED
            elif info.kind in (Kind.COMPUTE, Kind.LIFT):
                figures = recorder.measure(tensor, memory)
                if is_bad(figures) and not info.is_fill:
                    self._look_into(call, outputs, figures)
                if by_index is not None and index is not None:
                    inputs = [call.inputs[at] for at in sorted(by_index[index] + by_index[None])]
            if not node.is_defined:
                recorder.define(
                    node, call.inputs or inputs, tensor, _attributes(info, args, kwargs)
                )
            traced = recorder.add(node, slot, tensor, figures, inputs)
            if memory is None:
                continue
            if info.kind is Kind.BLANK:
                recorder.lineage.allocate(memory)
            elif info.kind is not Kind.VIEW:
                recorder.lineage.write(memory, traced, is_shared=info.kind is Kind.LIFT)
            elif figures is not UNMEASURED:
                recorder.lineage.alias(memory, traced)
        if not node.is_defined:
            recorder.define(node, call.inputs, None, _attributes(info, args, kwargs))
        if recorder.journal.is_overdue:
            recorder.publish()

    def _look_into(self, call: _Call, outputs: list[Found], figures: list[float]) -> None:
        """Spends a little more on the rare op that makes a bad value out of better ones."""
        recorder = self._recorder
        known = [traced.figures for traced in call.inputs if traced.figures]
        if not any(map(is_bad, known)):
            # NumPy, or another thread, may have written to an input since it was measured.
            for index, (tensor, _) in enumerate(call.read[: len(call.inputs)]):
                memory = readable(tensor)
                if memory is None or not memory.is_cpu or call.info.writes:
                    continue
                if call.inputs[index].figures and is_bad(recorder.meter.measure(memory)):
                    recorder.lineage.doubt(memory)
                    call.inputs[index] = recorder.read(tensor, call.node.place)
        elif not figures[2] or any(each[2] for each in known):
            return  # It passes on what it was given.
        if self._keeps_faults and call.node not in self._faults_kept:
            self._faults_kept.add(call.node)
            written = {id(tensor) for tensor, _ in outputs}
            for (tensor, _), traced in zip(call.read, call.inputs, strict=False):
                memory = call.saved.get(id(tensor)) if id(tensor) in written else readable(tensor)
                if memory is not None:
                    recorder.values.keep(traced, memory)

    def _pass_over(self, outputs: list[Found]) -> None:
        for tensor, _ in outputs:
            if (memory := readable(tensor)) is not None:
                self._recorder.lineage.write_unobserved(memory)


def _outputs(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[Found]:
    """What the op returned, and what else it wrote to."""
    if isinstance(result, torch.Tensor):
        outputs: list[Found] = [(result, None)]
        if len(info.writes) == 1 and args and info.writes[0][0] == 0 and args[0] is result:
            return outputs
    else:
        outputs = tensors_in(result if isinstance(result, tuple) else (result,))
    if info.writes:
        returned = {id(tensor) for tensor, _ in outputs}
        written = tensors_in(pick(info.writes, args, kwargs))
        outputs += [found for found in written if id(found[0]) not in returned]
    return outputs


def _inputs_by_index(call: _Call) -> dict[int | None, list[int]]:
    """For each place in a list op's lists, which inputs lie there. Under None, those in no list."""
    found = defaultdict(list)
    for at, (_, index) in enumerate(call.read):
        found[index].append(at)
    return found


def _constant(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The NaN or infinity that the program asks a fill to write, if it does."""
    for value in pick(info.scalars, args, kwargs):
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
    return ""


def _attributes(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    which = (*info.scalars, *(info.reads or ()))  # A number can stand in for a tensor.
    attributes = {
        name: str(value)
        for (_, name), value in zip(which, pick(which, args, kwargs), strict=True)
        if isinstance(value, _SCALARS)
        or (
            isinstance(value, list) and len(value) <= 8 and all(type(each) is int for each in value)
        )
    }
    if info.is_fill and (constant := _constant(info, args, kwargs)):
        attributes["constant"] = constant
    if (autograd_node := internals.running_autograd_node()) is not None:
        attributes["autograd_node"] = autograd_node.name()
    return attributes
