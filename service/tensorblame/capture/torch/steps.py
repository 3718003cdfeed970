"""Counts steps, and switches op tracing on for the sampled ones."""

import threading
import weakref
from collections.abc import Callable

import torch

from tensorblame.capture.torch import internals
from tensorblame.capture.torch.checks import Checks, parameters_of
from tensorblame.capture.torch.recorder import Recorder


class Steps:
    """Its methods run under the recorder's lock."""

    def __init__(
        self, recorder: Recorder, checks: Checks, mode: internals.OpMode, every: int
    ) -> None:
        self._recorder, self._checks, self._mode = recorder, checks, mode
        self.every = every
        self.is_explicit = False
        self.updates = self.backward_passes = 0
        # With several optimizers, as in a GAN, the last of an iteration ends the step.
        self._closer: Callable[[], torch.optim.Optimizer | None] = lambda: None
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    @property
    def are_marked(self) -> bool:
        """By an optimizer, or by the program."""
        return bool(self.updates or self.is_explicit)

    def sample(self) -> None:
        """Traces this step's ops, or stops, as the sampling says."""
        self.trace_ops(self.every > 0 and self._recorder.journal.step % self.every == 0)

    def trace_ops(self, on: bool) -> None:
        if threading.get_ident() != self._recorder.thread:
            return
        if not on:
            self._recorder.lineage.clear()
        self._recorder.traces_ops = on
        self._mode.switch(on)

    def begin_backward(self, roots: list[torch.Tensor]) -> None:
        self.backward_passes += 1
        # Only ops show an update by hand, so it takes a trace of every step to follow them.
        if self.every == 1 and not self.are_marked:
            self._recorder.hand_update.expect(internals.leaves_behind(roots), self._updated_by_hand)

    def updated(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer has stepped, or a loss scaler has skipped its step."""
        journal, closer = self._recorder.journal, self._closer()
        if journal.step <= 2 and not self.are_marked:
            journal.step = 0  # The weights were only moved and moved back, as by SAM.
        self.updates += 1
        is_new = optimizer not in self._known
        self._known.add(optimizer)
        if self.is_explicit:
            self._checks.record()
        elif is_new and closer and not self._stepped and _are_disjoint(optimizer, closer):
            # It turns out that the step before had a second half.
            journal.step -= 1
            self._close_with(optimizer)
        elif is_new or closer in (optimizer, None) or optimizer in self._stepped:
            self._close_with(optimizer)
        else:
            self._stepped.add(optimizer)
            self._checks.record()

    def begin(self, step: int) -> None:
        self._turn_to(step)
        self.sample()

    def _updated_by_hand(self) -> None:
        """This runs inside an op's handler, where the mode cannot be switched."""
        self._turn_to(self._recorder.journal.step + 1)

    def _turn_to(self, step: int) -> None:
        recorder = self._recorder
        self._checks.publish()
        self._checks.replayed.clear()
        self._stepped.clear()
        recorder.journal.begin(step)
        recorder.nodes.restart()
        recorder.lineage.next_step()
        recorder.places.next_step()
        recorder.hand_update.cancel()
        recorder.compiled_call = None

    def _close_with(self, optimizer: torch.optim.Optimizer) -> None:
        self._closer = weakref.ref(optimizer)
        self.begin(self._recorder.journal.step + 1)


def _are_disjoint(one: torch.optim.Optimizer, other: torch.optim.Optimizer) -> bool:
    return set(map(id, parameters_of(one))).isdisjoint(map(id, parameters_of(other)))
