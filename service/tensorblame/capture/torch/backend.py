"""Starts and ends PyTorch capture."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tensorblame.capture.channel import Channel
from tensorblame.capture.settings import Settings
from tensorblame.capture.torch import internals
from tensorblame.capture.torch.checks import Checks
from tensorblame.capture.torch.guard import Guard
from tensorblame.capture.torch.hooks import Hooks
from tensorblame.capture.torch.ops import Ops
from tensorblame.capture.torch.recorder import Recorder
from tensorblame.capture.torch.steps import Steps
from tensorblame.errors import InvalidError

logger = logging.getLogger("tensorblame")

_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


def _deactivate_in_child() -> None:
    """A fork, such as a DataLoader's worker, has our hooks but none of our threads."""
    for recorder in _recorders:
        recorder.is_active = False


os.register_at_fork(after_in_child=_deactivate_in_child)


class Backend:
    def __init__(self, settings: Settings, may_stop: Callable[[], None]) -> None:
        self._settings = settings
        self._channel = Channel(settings, f"torch {torch.__version__}")
        self._recorder = Recorder(settings, self._channel.outbox)
        _recorders.add(self._recorder)
        self._checks = Checks(self._recorder)
        self._mode = internals.OpMode(Ops(settings, self._recorder).handle)
        every = 1 if settings.every is None else settings.every
        self._steps = Steps(self._recorder, self._checks, self._mode, every)
        self._hooks = Hooks(self._recorder, self._checks, self._steps, after_update=may_stop)
        self.attach()

    def attach(self) -> None:
        with contextlib.ExitStack() as undo:
            self._hooks.install(undo)
            undo.callback(self._mode.switch, False)
            self._steps.sample()
            self._undo = undo.pop_all()

    def detach(self) -> None:
        """Leaves PyTorch as it was."""
        self._undo.close()

    @property
    def has_damage(self) -> bool:
        return self._checks.has_damage

    def step(self, number: int) -> None:
        def begin() -> None:
            self._steps.is_explicit = True
            self._steps.begin(number)

        self._recorder.safely("a step's end", begin)

    def adopt(self, model: torch.nn.Module) -> None:
        """Names modules from this one down, though it is never called as a whole."""
        self._recorder.safely("naming modules", lambda: self._recorder.modules.adopt(model))

    def guard(self, step: Callable[..., Any], model: Any) -> Callable[..., Any]:
        is_many = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
        models = list(model) if is_many else [model]
        if not all(isinstance(each, torch.nn.Module) for each in models):
            raise InvalidError("model: must be a torch.nn.Module, or a list of them")
        if self._settings.every is None:
            self._steps.every = 0
            self._steps.sample()
        guard = Guard(step, models, self._recorder, self._checks, self._steps, self._hooks)

        @functools.wraps(step, updated=())
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return guard.run(*args, **kwargs)

        return guarded

    def stop(self, deadline: float) -> bool:
        self.detach()
        self._recorder.lineage.clear()
        self._recorder.safely("the trace's end", lambda: self._checks.publish(is_last=True))
        self._recorder.is_active = False
        is_one_step = not (self._steps.are_marked or self._recorder.journal.step)
        if is_one_step and self._steps.backward_passes > 2:
            logger.warning(
                "tensorblame: no optimizer stepped, so the whole run is step 0. "
                "Mark the steps with `tracer.step()`."
            )
        return self._channel.close(deadline)
