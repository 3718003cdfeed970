"""Records each op: its node, the traces that it read, and a trace of each tensor that it wrote."""

import re
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled

from tensorblame.capture.settings import Settings
from tensorblame.capture.torch import arguments, internals
from tensorblame.capture.torch.arguments import Args, Keywords, pick, tensors_in
from tensorblame.capture.torch.calls import Call, Faults
from tensorblame.capture.torch.forms import form_of, outline_of
from tensorblame.capture.torch.journal import Traced
from tensorblame.capture.torch.memory import readable
from tensorblame.capture.torch.meter import UNMEASURED, is_bad
from tensorblame.capture.torch.nodes import Place
from tensorblame.capture.torch.op_info import Kind, OpInfo, op_info
from tensorblame.capture.torch.recorder import COMPILED, Recorder
from tensorblame.v1 import events_pb2 as events

_FILTERED = "Ops outside the `modules` and `ops` filters were not traced."
_UNREADABLE = "Nested, quantized and custom tensors were not measured."
# Looking up an enum's member is slow, and this file's code runs for every op.
_COMPUTE, _VIEW, _COLLECTIVE, _IGNORED = Kind.COMPUTE, Kind.VIEW, Kind.COLLECTIVE, Kind.IGNORED


class CollectiveInReplayError(Exception):
    """Other ranks are not replaying, so the op would wait for ever or take their next message."""


class Ops:
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._recorder = recorder
        self._modules = re.compile(settings.modules) if settings.modules else None
        self._op_types = re.compile(settings.ops) if settings.ops else None
        self._faults = Faults(recorder, keeps_inputs=settings.fault_values)
        self._may_use_cuda = torch.backends.cuda.is_built()
        # By id, since an op's own hash is Python code.
        self._infos: dict[int, OpInfo] = {}

    def handle(self, op: Any, args: Args, kwargs: Keywords) -> Any:
        recorder = self._recorder
        info = self._infos.get(id(op)) or self._infos.setdefault(id(op), op_info(op))
        if not recorder.is_active or info.kind is _IGNORED:
            return op(*args, **kwargs)
        if internals.modes_beneath():  # Our ops must not end up in an exported graph.
            recorder.lineage.distrust()
            return op(*args, **kwargs)
        if recorder.replay is not None:
            if info.kind is Kind.COLLECTIVE:
                raise CollectiveInReplayError(info.name)
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, torch.Generator):
                    recorder.replay.callback(argument.set_state, argument.get_state())

        call = None
        with recorder.lock:
            try:
                if place := self._place(internals.op_caller(), info):
                    call = self._before(place, info, args, kwargs)
            except Exception as error:
                recorder.failed(info.name, error)
        if call and recorder.stopwatch:
            result = recorder.stopwatch.time(call.node.id, op, args, kwargs)
        else:
            result = info.run(*args, **kwargs)
        with recorder.lock:
            try:
                if call:
                    self._after(call, args, kwargs, result)
                elif info.kind is not Kind.VIEW:
                    self._pass_over(arguments.outputs(info, args, kwargs, result))
            except Exception as error:
                recorder.failed(info.name, error)
        return result

    def _place(self, frame: FrameType | None, info: OpInfo) -> Place | None:
        """None for an op that is not to be traced."""
        # A kernel of ours must not become part of the user's CUDA graph.
        is_capturing = self._may_use_cuda and _is_capturing_cuda_graph()
        place = None if is_capturing else self._recorder.places.of_op(frame)
        if place is None:
            self._recorder.lose_sight(COMPILED)
        elif (self._modules and not self._modules.search(place.site.module)) or (
            self._op_types and not self._op_types.search(info.name)
        ):
            self._recorder.journal.note(events.GAP_KIND_SKIPPED, _FILTERED)
            return None
        return place

    def _before(self, place: Place, info: OpInfo, args: Args, kwargs: Keywords) -> Call:
        recorder, kind = self._recorder, info.kind
        read = arguments.inputs(info, args, kwargs)
        inputs: list[Traced] = []
        if kind is _COMPUTE:
            for tensor in read:
                inputs.append(recorder.lineage.known(tensor) or recorder.read_anew(tensor, place))
        elif kind is _COLLECTIVE:
            # Some of its arguments are only room for the result, so none is measured.
            for memory in map(readable, read):
                if memory is not None:
                    inputs += recorder.lineage.peek(memory, form_of(memory))[1]

        variant = arguments.constant(info, args, kwargs) if info.is_fill else ""
        has_autograd = is_grad_enabled()
        # Without autograd nothing marks the end of a pass, as in an evaluation loop.
        is_counted = has_autograd or place.phase != events.PHASE_FORWARD
        node = recorder.nodes.next(place, info.name, variant, is_counted)
        if has_autograd or place.phase != events.PHASE_OPTIMIZER:
            recorder.places.ran(node, read)
        call = Call(info, node, read, inputs, {})
        if self._faults.keeps_inputs and kind is _COMPUTE:
            self._faults.save(call, tensors_in(pick(info.writes, args, kwargs)))
        return call

    def _after(self, call: Call, args: Args, kwargs: Keywords, result: Any) -> None:
        recorder, info = self._recorder, call.info
        outputs = arguments.outputs(info, args, kwargs, result)
        if not call.node.is_defined:
            self._define(call, outputs, arguments.attributes(info, args, kwargs))
        if info.is_listwise and info.kind is _COMPUTE:
            call.sources = arguments.sources_in_lists(info, args, kwargs, result)
        for slot, tensor in enumerate(outputs):
            if (memory := readable(tensor)) is None:
                self._add_unreadable(call, slot, tensor)
                continue
            form = form_of(memory)
            outline = form.outline if memory is tensor else outline_of(tensor)
            if info.kind is _VIEW:
                figures, inputs = recorder.lineage.peek(memory, form)
                traced = recorder.add(call.node, slot, tensor, outline, figures, inputs)
                if figures is not UNMEASURED:
                    recorder.lineage.alias(memory, form, traced)
            elif info.kind is _COMPUTE or info.kind is Kind.LIFT:
                figures = recorder.meter.measure(memory)
                if is_bad(figures) and not info.is_fill:
                    self._faults.look_into(call, outputs, figures)
                inputs = call.inputs_of(tensor) if call.sources else call.inputs
                traced = recorder.add(call.node, slot, tensor, outline, figures, inputs)
                recorder.lineage.write(memory, form, traced, is_shared=info.kind is not _COMPUTE)
            else:
                traced = recorder.add(call.node, slot, tensor, outline, UNMEASURED, call.inputs)
                if info.kind is _COLLECTIVE:
                    recorder.lineage.write(memory, form, traced, is_shared=False)
                else:
                    recorder.lineage.allocate(memory)
        if recorder.hand_update.waiting and call.node.place.phase == events.PHASE_FORWARD:
            recorder.hand_update.saw(info.name, outputs)
        if recorder.journal.is_overdue:
            recorder.publish()

    def _define(self, call: Call, outputs: list[torch.Tensor], attributes: dict[str, str]) -> None:
        inputs, device = call.inputs, ""
        if outputs:
            device = outline_of(outputs[0]).layout.device
            if call.info.kind is _VIEW and (memory := readable(outputs[0])) is not None:
                _, inputs = self._recorder.lineage.peek(memory, form_of(memory))
        self._recorder.nodes.define(call.node, inputs, device, attributes)

    def _add_unreadable(self, call: Call, slot: int, tensor: torch.Tensor) -> None:
        recorder = self._recorder
        if call.info.kind in (_COMPUTE, Kind.LIFT) and not tensor.is_meta:
            recorder.journal.note(events.GAP_KIND_HIDDEN, _UNREADABLE)
        inputs = call.inputs_of(tensor)
        recorder.add(call.node, slot, tensor, outline_of(tensor), UNMEASURED, inputs)

    def _pass_over(self, outputs: list[torch.Tensor]) -> None:
        for memory in map(readable, outputs):
            if memory is not None:
                self._recorder.lineage.write_unobserved(memory)


def _is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
