"""Runs a step untraced, and again at op level if it went bad."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorblame.capture.torch import internals, readings
from tensorblame.capture.torch.checks import Checks
from tensorblame.capture.torch.hooks import Hooks
from tensorblame.capture.torch.ops import CollectiveInReplayError
from tensorblame.capture.torch.recorder import Recorder
from tensorblame.capture.torch.snapshot import GradientsAside, Snapshot
from tensorblame.capture.torch.steps import Steps
from tensorblame.v1 import events_pb2 as events

_NOT_REPRODUCED = (
    "A replay did not reproduce the fault. It came from another rank, from compiled or "
    "non-deterministic kernels, from gradients added up earlier, or from state not restored."
)
_UPDATED = "A bad step was not replayed, since the guarded function itself updates weights."
_SHARDED = "A bad step was not replayed, since a sharded model cannot run on one rank alone."


class _Harm(NamedTuple):
    loss: bool
    gradients: bool


@dataclass
class _Start:
    """What a replay needs of the moment before the step."""

    snapshot: Snapshot
    arguments: Any
    first_check: int
    updates: int
    versions: list[int]


class Guard:
    def __init__(
        self,
        step: Callable[..., Any],
        models: Sequence[torch.nn.Module],
        recorder: Recorder,
        checks: Checks,
        steps: Steps,
        hooks: Hooks,
    ) -> None:
        self._step = step
        self._recorder, self._checks, self._steps, self._hooks = recorder, checks, steps, hooks
        modules = [module for model in models for module in model.modules()]
        self._buffer_owners = [
            m for m in modules if next(m.buffers(recurse=False), None) is not None
        ]
        self._parameters = list(dict.fromkeys(p for model in models for p in model.parameters()))
        self._is_sharded = any(map(internals.is_sharded, modules))
        self._harm = _Harm(False, False)
        self._repeats = 0
        for model in models:
            recorder.modules.adopt(model)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not self._recorder.is_active or self._recorder.traces_ops:
            return self._step(*args, **kwargs)
        start = self._recorder.safely("the guard", lambda: self._prepare(args, kwargs))
        result = self._step(*args, **kwargs)
        if start and self._recorder.safely("the guard", lambda: self._needs_replay(start, result)):
            # Not `safely`: the replay needs autograd, and its threads need the recorder's lock.
            try:
                self._replay(start)
            except Exception as error:
                self._recorder.failed("a replay", error)
        return result

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Start:
        self._checks.make_room()
        snapshot = self._snapshot()
        # The step may write into its batch.
        arguments = internals.map_tensors(
            lambda t: t if t.requires_grad else t.clone(), (args, kwargs)
        )
        versions = internals.versions(self._parameters)
        return _Start(snapshot, arguments, len(self._checks.waiting), self._steps.updates, versions)

    def _snapshot(self) -> Snapshot:
        devices = {parameter.device for parameter in self._parameters}
        return Snapshot(self._buffer_owners, [d for d in devices if d.type not in ("cpu", "meta")])

    def _needs_replay(self, start: _Start, result: Any) -> bool:
        updated = self._steps.updates != start.updates
        if len(self._checks.waiting) == start.first_check and not updated:
            self._checks.of_loss(result)  # The backward pass was compiled with the rest.
        harm = self._assess(start.first_check)
        self._repeats = self._repeats + 1 if harm == self._harm else 1
        self._harm = harm
        if not any(harm):
            return False
        updated |= internals.versions(self._parameters) != start.versions
        if updated or self._is_sharded:
            self._note(_UPDATED if updated else _SHARDED)
            return False
        # A run that stays broken is replayed ever more rarely: the 1st, 2nd, 4th, 8th time.
        return self._repeats.bit_count() == 1

    def _assess(self, first_check: int) -> _Harm:
        losses = self._checks.waiting[first_check:]
        present = [gradient for p in self._parameters if (gradient := p.grad) is not None]
        gradients = readings.Reading(present, readings.quickest)
        readings.settle([gradients, *(check.reading for check in losses)])
        return _Harm(any(check.reading.is_bad for check in losses), gradients.is_bad)

    def _replay(self, start: _Start) -> None:
        checks = self._checks
        originals = checks.waiting[start.first_check :]
        del checks.waiting[start.first_check :]
        is_reproduced = False
        try:
            with self._rewound(start):
                args, kwargs = start.arguments
                self._step(*args, **kwargs)
                is_reproduced = bool(self._recorder.safely("a replay", lambda: self._link(start)))
        except CollectiveInReplayError as error:
            self._note(f"A replay stopped at {error}, which other ranks would not have answered.")
        except Exception as error:
            self._note(f"A replay stopped with {type(error).__name__}: {str(error)[:200]}")
        replayed = checks.waiting[start.first_check :]
        if not is_reproduced and not any(check.reading.is_bad for check in replayed):
            checks.waiting[start.first_check :] = originals
        self._recorder.safely("a replay", checks.publish)

    def _link(self, start: _Start) -> bool:
        """Makes the replay's gradients stand for the real ones, if they went bad alike."""
        if self._assess(start.first_check) != self._harm:
            self._note(_NOT_REPRODUCED)
            return False
        place = self._recorder.places.here(events.PHASE_BACKWARD)
        for parameter in self._parameters:
            if parameter.grad is not None:
                self._checks.replayed[id(parameter)] = self._recorder.read(parameter.grad, place)
        return True

    def _rewound(self, start: _Start) -> contextlib.ExitStack:
        """Inside, all is as before the step, and traced. After, all is as the step left it."""
        with contextlib.ExitStack() as undo:
            with internals.unseen():
                undo.callback(_unseen, self._snapshot().restore)
                start.snapshot.restore()
            aside = GradientsAside(self._parameters)
            undo.callback(aside.restore)
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(internals.ddp_bypassed())
            for owner, name, value in (
                (self._hooks, "before_backward", aside.take_all_behind),
                (self._recorder, "replay", undo.enter_context(contextlib.ExitStack())),
                (self._recorder.places, "sees_compiled_code", True),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            undo.callback(self._steps.trace_ops, False)
            self._recorder.nodes.restart()
            self._steps.trace_ops(True)
            return undo.pop_all()

    def _note(self, detail: str) -> None:
        self._recorder.journal.note(events.GAP_KIND_HIDDEN, detail)


def _unseen(work: Callable[[], None]) -> None:
    with internals.unseen():
        work()
