"""One call of an op, and a closer look at the rare one that makes a bad value."""

from dataclasses import dataclass

import torch

from tensorblame.capture.torch.journal import Traced
from tensorblame.capture.torch.memory import readable
from tensorblame.capture.torch.meter import Figures, is_bad
from tensorblame.capture.torch.nodes import Node
from tensorblame.capture.torch.op_info import OpInfo
from tensorblame.capture.torch.recorder import Recorder


@dataclass(slots=True)
class Call:
    info: OpInfo
    node: Node
    read: list[torch.Tensor]
    inputs: list[Traced]
    # Copies of the inputs that the op overwrites, in case it turns out to be a fault.
    saved: dict[int, torch.Tensor]
    # Of a listwise op: by an output's id, which of the inputs are its own.
    sources: dict[int, list[int]] | None = None

    def inputs_of(self, output: torch.Tensor) -> list[Traced]:
        own = self.sources.get(id(output)) if self.sources else None
        return self.inputs if own is None else [self.inputs[at] for at in own]


class Faults:
    def __init__(self, recorder: Recorder, keeps_inputs: bool) -> None:
        self._recorder, self.keeps_inputs = recorder, keeps_inputs
        self._kept: set[Node] = set()

    def save(self, call: Call, overwritten: list[torch.Tensor]) -> None:
        for tensor in overwritten:
            if (memory := readable(tensor)) is not None and self._recorder.values.fits(memory):
                call.saved[id(tensor)] = memory.clone()

    def look_into(self, call: Call, outputs: list[torch.Tensor], figures: Figures) -> None:
        """`figures` are those of a bad output."""
        known = [traced.figures for traced in call.inputs if traced.figures]
        if not any(map(is_bad, known)):
            self._measure_inputs_again(call)
        elif not figures[2] or any(each[2] for each in known):
            return  # It passes on what it was given, and makes no NaN out of infinities.
        if self.keeps_inputs and call.node not in self._kept:
            self._kept.add(call.node)
            written = set(map(id, outputs))
            for tensor, traced in zip(call.read, call.inputs, strict=False):
                memory = call.saved.get(id(tensor)) if id(tensor) in written else readable(tensor)
                if memory is not None:
                    self._recorder.values.keep(traced, memory)

    def _measure_inputs_again(self, call: Call) -> None:
        """NumPy, or another thread, may have written to one since it was measured."""
        recorder = self._recorder
        call.inputs = call.inputs.copy()  # An earlier output's trace holds that list.
        for index, tensor in enumerate(call.read[: len(call.inputs)]):
            memory = readable(tensor)
            if memory is None or not memory.is_cpu or call.info.writes:
                continue
            if call.inputs[index].figures and is_bad(recorder.meter.measure(memory)):
                recorder.lineage.doubt(memory)
                call.inputs[index] = recorder.read(tensor, call.node.place)
