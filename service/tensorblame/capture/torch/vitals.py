"""Checks loss, gradients and weights in every step, whether or not its ops are traced."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from tensorblame.capture.torch import internals
from tensorblame.capture.torch.journal import Traced
from tensorblame.capture.torch.memory import readable
from tensorblame.capture.torch.meter import FINITE, UNMEASURED, Figures, Meter, is_bad
from tensorblame.capture.torch.nodes import Place
from tensorblame.capture.torch.recorder import Recorder
from tensorblame.v1 import events_pb2 as events

_OP_TYPES = {
    events.ROLE_LOSS: "loss",
    events.ROLE_GRADIENT: "gradient",
    events.ROLE_SKIPPED_GRADIENT: "gradient",
    events.ROLE_WEIGHT: "weight",
}


class Norms:
    """Started with one launch to each device and type. `settle` fetches them."""

    def __init__(self, tensors: Sequence[torch.Tensor], are_losses: bool = False) -> None:
        """Of a loss, the value is fetched, so that it keeps its sign."""
        self.tensors, self._are_losses = tensors, are_losses
        self.values = [math.nan] * len(tensors)
        self.figures: list[Figures] = [UNMEASURED] * len(tensors)
        self.is_bad = False
        groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
        for index, tensor in enumerate(tensors):
            # A sparse gradient can list an element many times, and their sum is its value.
            if (memory := readable(tensor.coalesce() if tensor.is_sparse else tensor)) is not None:
                groups[memory.device, memory.dtype][index] = memory
        self.started = [(_norms([*g.values()], are_losses), [*g]) for g in groups.values()]

    def fill(self, index: int, value: float) -> None:
        self.values[index] = abs(value)
        self.figures[index] = [value, value, *FINITE[2:]] if self._are_losses else FINITE
        # Finite elements can overflow a norm too, so they are counted.
        if not math.isfinite(value):
            memory = readable(self.tensors[index])
            assert memory is not None
            self.figures[index] = Meter(wait=True).measure(memory)
            self.is_bad |= is_bad(self.figures[index])


def _norms(tensors: list[torch.Tensor], are_losses: bool) -> torch.Tensor:
    dtype = tensors[0].dtype
    if are_losses:
        return torch.stack([tensor.real.sum() for tensor in tensors])
    if dtype in (torch.float16, torch.bfloat16):
        return torch.stack(internals.norms(tensors, torch.float32))
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        tensors = [tensor.float() for tensor in tensors]
    return torch.stack(internals.norms(tensors, None))


def settle(all_norms: Iterable[Norms]) -> None:
    """Fetches them, with one copy from each device."""
    by_device = defaultdict(list)
    for norms in all_norms:
        for on_device, indexes in norms.started:
            by_device[on_device.device].append((norms, on_device, indexes))
        norms.started = []
    for parts in by_device.values():
        fetched = iter(torch.cat([on_device for _, on_device, _ in parts]).tolist())
        for norms, _, indexes in parts:
            for index in indexes:
                norms.fill(index, next(fetched))


@dataclass(frozen=True)
class Check:
    role: events.Role.ValueType
    place: Place
    names: Sequence[str]
    norms: Norms
    # The tensors' own traces at op level, or else those that stand for them in a replay.
    sources: Sequence[Traced | None]
    is_traced: bool

    def record(self, recorder: Recorder) -> None:
        op_type, norms = _OP_TYPES[self.role], self.norms
        for name, tensor, norm, figures, source in zip(
            self.names, norms.tensors, norms.values, norms.figures, self.sources, strict=True
        ):
            if self.is_traced and source and source.figures and figures is FINITE:
                figures = source.figures  # These have a range, which a norm does not tell.
            node = recorder.nodes.named(
                self.place, op_type, f"{name}/{op_type}" if name else op_type
            )
            traced = recorder.add(node, 0, tensor, figures, [source] if source else [], self.role)
            recorder.journal.norms[traced.order] = norm
