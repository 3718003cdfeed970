"""`trace`: starts capture for each framework that the program has imported, or comes to import."""

import atexit
import importlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, Protocol, Self, TypeVar

import wrapt

from tensorblame.capture import launcher
from tensorblame.capture.report import why_report
from tensorblame.capture.settings import FRAMEWORKS, Settings
from tensorblame.errors import DamageError, InvalidError

logger = logging.getLogger("tensorblame")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SQLITE = "sqlite:///"


class Backend(Protocol):
    """Made from the settings, and a function to call wherever the training may be stopped."""

    @property
    def has_damage(self) -> bool: ...

    def step(self, number: int) -> None:
        """What follows belongs to that step, and steps are no longer worked out."""

    def stop(self, deadline: float) -> bool:
        """Undoes all hooks, and delivers until the monotonic deadline. False if it saw nothing."""


def trace(
    run: str | None = None,
    *,
    db: str | None = None,
    server: str | None = None,
    tags: Mapping[str, object] | None = None,
    framework: Literal["torch", "tensorflow"] | None = None,
    every: int | None = None,
    modules: str | None = None,
    ops: str | None = None,
    profile: bool = False,
    values: str | None = None,
    fault_values: bool = False,
    stop_on_damage: bool = False,
    value_bytes: int = Settings.value_bytes,
    spool_bytes: int = Settings.spool_bytes,
    exit_seconds: float = Settings.exit_seconds,
) -> "Tracer":
    """Records what PyTorch or TensorFlow does in a `with` block.

    Patterns are Python regular expressions, and match anywhere in a name.

    Args:
        run: The run's name. Default: TENSORBLAME_RUN, or one that all ranks of this job agree on.
        db: A database URL. Default: TENSORBLAME_DB, or the embedded database.
        server: HOST:PORT of a server. Default: TENSORBLAME_SERVER.
        tags: Labels for the run.
        framework: Trace only this one, in a program that imports both.
        every: Trace the ops of every Nth step, or of none if 0. Loss, gradients and weights are
            checked in every step. Default: 1, or 0 once `Tracer.guard` is used. PyTorch only.
        modules: Trace only ops in modules whose paths match. PyTorch only.
        ops: Trace only ops whose types match.
        profile: Record each op's time. PyTorch only.
        values: Store the elements of the tensors whose names match. PyTorch only.
        fault_values: Store the inputs of each op that is the first to make a NaN or an infinity.
            On a GPU this waits for every op. PyTorch only.
        stop_on_damage: Raise `DamageError`, with the `why` report, once a loss, a gradient or a
            weight is not finite.
        value_bytes: The most bytes of elements to store, in all.
        spool_bytes: The most bytes that may wait on disk while the server is slow or away.
        exit_seconds: How long the end of the block may wait for delivery.
    """
    return Tracer(Settings(**{**locals(), "tags": dict(tags or {})}))


class Tracer:
    """Made by `trace`. Use it in a `with` block, or call `start` and `stop`.

    A process has one trace at a time: one that starts inside another joins it.
    """

    _active: "Tracer | None" = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._backends: dict[str, Backend] = {}
        self._outer: Tracer | None = None
        self._pid = os.getpid()
        self._next_step = 1

    @property
    def run(self) -> str:
        """The run's name, which is settled when the trace starts."""
        return (self._outer or self)._settings.run or ""

    def start(self) -> Self:
        if (active := Tracer._active) and active._pid == os.getpid():
            self._outer = None if active is self else active
            return self
        self._settings, self._pid = _resolved(self._settings), os.getpid()
        Tracer._active = self
        atexit.register(self.stop)
        for framework in [self._settings.framework] if self._settings.framework else FRAMEWORKS:
            wrapt.register_post_import_hook(self._attach, framework)
        return self

    def stop(self) -> None:
        self._outer = None
        if Tracer._active is not self or self._pid != os.getpid():
            return
        Tracer._active = None
        atexit.unregister(self.stop)
        deadline = time.monotonic() + self._settings.exit_seconds
        saw_something = False
        while self._backends:
            framework, backend = self._backends.popitem()
            try:
                saw_something |= backend.stop(deadline)
            except Exception:
                logger.exception("tensorblame: the end of the %s trace failed.", framework)
        if not saw_something:
            logger.warning(
                "tensorblame: no PyTorch or TensorFlow op was seen, so no run is stored."
            )

    def step(self, next_step: int | None = None) -> None:
        """Ends a step. After the first call, steps no longer follow the optimizer.

        `next_step` numbers the one that begins, as when training resumes from a checkpoint.
        """
        if next_step is not None and next_step < 0:
            raise InvalidError("next_step: must not be negative")
        tracer = self._outer or self
        number = tracer._next_step if next_step is None else int(next_step)
        tracer._next_step = number + 1
        for backend in tracer._backends.values():
            backend.step(number)
        tracer._stop_if_damaged()

    def guard(self, step: Callable[Arguments, Result], model: Any) -> Callable[Arguments, Result]:
        """Wraps a PyTorch function that runs the forward and the backward pass of `model`.

        It runs untraced. When its loss or a gradient is not finite, it runs once more at op level,
        and then all is put back as the first run left it. So pass the batch as an argument, and
        keep `optimizer.step()` and other side effects outside. `model` may be a list of modules.
        """
        backend: Any = (self._outer or self)._backends.get("torch")
        if backend is None:
            logger.warning("tensorblame: guard does nothing outside a running PyTorch trace.")
            return step
        guarded: Callable[Arguments, Result] = backend.guard(step, model)
        return guarded

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, *exception: object) -> None:
        backends = list(self._backends.values())
        self.stop()
        if kind is None and self._settings.stop_on_damage and any(b.has_damage for b in backends):
            raise DamageError(why_report(self._settings))

    def _stop_if_damaged(self) -> None:
        is_asked = self._settings.stop_on_damage and self._pid == os.getpid()
        if is_asked and any(backend.has_damage for backend in self._backends.values()):
            self.__exit__(None)

    def _adopt(self, model: Any) -> None:
        """For a trainer that calls a PyTorch model's parts, and never the model."""
        backend: Any = (self._outer or self)._backends.get("torch")
        if backend:
            backend.adopt(model)

    def _attach(self, module: Any) -> None:
        framework = module.__name__
        if Tracer._active is not self or framework in self._backends or self._pid != os.getpid():
            return
        try:
            backend = importlib.import_module(f"tensorblame.capture.{framework}.backend")
            self._backends[framework] = backend.Backend(self._settings, self._stop_if_damaged)
        except Exception:
            logger.exception("tensorblame: %s cannot be traced, and runs on untraced.", framework)


def _resolved(settings: Settings) -> Settings:
    """Pins down what depends on the environment and the working folder, which may change."""
    db, server = settings.db, settings.server
    if not db and not server:
        server = os.environ.get("TENSORBLAME_SERVER") or None
        db = None if server else os.environ.get("TENSORBLAME_DB") or None
    if db and db.startswith(_SQLITE) and db[len(_SQLITE) :][:1] not in ("/", "~", ":", ""):
        db = f"{_SQLITE}{Path.cwd() / db.removeprefix(_SQLITE)}"
    if ca_file := os.environ.get("TENSORBLAME_CA_FILE"):  # Child processes read it later.
        os.environ["TENSORBLAME_CA_FILE"] = str(Path(ca_file).expanduser().absolute())
    return replace(settings, run=settings.run or launcher.run_name(), db=db, server=server)
