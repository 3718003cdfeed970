"""Counts steps, switches op tracing on for the sampled ones, and records each step's vitals."""

import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from tensorblame.capture.torch import internals, vitals
from tensorblame.capture.torch.journal import Traced
from tensorblame.capture.torch.nodes import Place
from tensorblame.capture.torch.recorder import Recorder
from tensorblame.columns.traces import DAMAGE_ROLES
from tensorblame.v1 import events_pb2 as events

_SAMPLED = (
    "Ops were not traced in some steps, only loss, gradients and weights. `every=1` traces all."
)
_OTHER_THREAD = "Training ran on a thread other than the trace's, where ops are not seen."
_MOST_CHECKS_WAITING = 64


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Steps:
    """Its methods run under the recorder's lock."""

    def __init__(self, recorder: Recorder, mode: internals.OpMode, every: int) -> None:
        self._recorder, self._mode = recorder, mode
        self._thread = threading.get_ident()
        self.every = every
        self.is_traced = False
        self.is_explicit = False
        self.updates = self.backward_passes = 0
        # Started, and not yet recorded.
        self.checks: list[vitals.Check] = []
        # By a parameter's id: the trace of its gradient in this step's replay.
        self.replayed: dict[int, Traced] = {}
        # With several optimizers, as in a GAN, the last of an iteration ends the step.
        self._closer: Callable[[], torch.optim.Optimizer | None] = lambda: None
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.has_damage = False

    def sample(self) -> None:
        """Traces this step's ops, or stops, as the sampling says."""
        self.trace_ops(self.every > 0 and self._recorder.journal.step % self.every == 0)

    def trace_ops(self, on: bool) -> None:
        if threading.get_ident() != self._thread:
            return
        if not on:
            self._recorder.lineage.clear()
        self.is_traced = on
        self._mode.switch(on)

    def leave(self) -> None:
        self._mode.switch(False)

    def check(
        self,
        role: events.Role.ValueType,
        place: Place,
        names: Sequence[str],
        tensors: Sequence[torch.Tensor],
        sources: Sequence[Traced | None] | None = None,
    ) -> None:
        recorder = self._recorder
        is_own_thread = threading.get_ident() == self._thread
        if not is_own_thread:
            recorder.journal.note(events.GAP_KIND_HIDDEN, _OTHER_THREAD)
        elif self.is_traced:
            if recorder.compiled_call:  # We may be inside it, between two of its kernels.
                recorder.lineage.distrust()
            sources = [recorder.read(tensor, place) for tensor in tensors]
        elif not self.replayed:
            recorder.journal.note(events.GAP_KIND_SKIPPED, _SAMPLED)
        sources = sources or [None] * len(tensors)
        reading = vitals.Reading(tensors, vitals.sums if role == events.ROLE_LOSS else vitals.norms)
        is_traced = self.is_traced and is_own_thread
        self.checks.append(vitals.Check(role, place, names, reading, sources, is_traced))
        if len(self.checks) > _MOST_CHECKS_WAITING:
            self.publish()

    def make_room(self) -> None:
        """So that the checks of the pass that begins are still waiting when it ends."""
        if len(self.checks) > _MOST_CHECKS_WAITING // 2:
            self.publish()

    def check_parameters(
        self, role: events.Role.ValueType, place: Place, optimizer: torch.optim.Optimizer
    ) -> None:
        """Those that have a gradient: the weights themselves, or their gradients."""
        names, tensors, sources = [], [], []
        name_of, is_weight = self._recorder.modules.known, role == events.ROLE_WEIGHT
        for index, parameter in enumerate(parameters_of(optimizer)):
            if (gradient := parameter.grad) is not None:
                names.append(name_of(parameter) or f"{type(optimizer).__name__}.parameters.{index}")
                tensors.append(parameter if is_weight else gradient)
                sources.append(None if is_weight else self.replayed.get(id(parameter)))
        self.check(role, place, names, tensors, sources)

    def updated(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer has stepped, or a loss scaler has skipped its step."""
        self.updates += 1
        journal, closer = self._recorder.journal, self._closer()
        is_new = optimizer not in self._known
        self._known.add(optimizer)
        if self.is_explicit:
            self._record_checks()
        elif is_new and closer and not self._stepped and _are_disjoint(optimizer, closer):
            # It turns out that the step before had a second half.
            journal.step -= 1
            self._close_with(optimizer)
        elif is_new or closer in (optimizer, None) or optimizer in self._stepped:
            self._close_with(optimizer)
        else:
            self._stepped.add(optimizer)
            self._record_checks()

    def begin(self, step: int) -> None:
        recorder = self._recorder
        self.publish()
        self.replayed.clear()
        self._stepped.clear()
        recorder.journal.begin(step)
        recorder.nodes.restart()
        recorder.lineage.next_step()
        recorder.places.next_step()
        recorder.compiled_call = None
        self.sample()

    def publish(self, is_last: bool = False) -> None:
        self._record_checks()
        self._recorder.publish(is_last)

    def _close_with(self, optimizer: torch.optim.Optimizer) -> None:
        self._closer = weakref.ref(optimizer)
        self.begin(self._recorder.journal.step + 1)

    def _record_checks(self) -> None:
        checks, self.checks = self.checks, []
        vitals.settle(check.reading for check in checks)
        for check in checks:
            check.record(self._recorder)
            self.has_damage |= check.reading.is_bad and check.role in DAMAGE_ROLES


def _are_disjoint(one: torch.optim.Optimizer, other: torch.optim.Optimizer) -> bool:
    return set(map(id, parameters_of(one))).isdisjoint(map(id, parameters_of(other)))
