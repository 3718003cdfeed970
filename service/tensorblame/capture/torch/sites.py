"""Reads the Python stack, to say where in the program an op is running."""

from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import tensorblame
from tensorblame.capture.torch import internals
from tensorblame.capture.torch.module_names import ModuleNames
from tensorblame.client.source_reader import is_library
from tensorblame.client.source_registry import Frame, SourceRegistry

_OURS = tuple(str(Path(tensorblame.__file__).parent / part) for part in ("capture", "integrations"))
_PLUMBING = ("torch/_dynamo/eval_frame.py", "torch/_compile.py", "<frozen runpy>")
# The one line that starts a spawned process.
_STARTER = "<string>"


@dataclass(frozen=True, eq=False)
class Site:
    """One stack, in one module."""

    frames: tuple[Frame, ...]
    stack_id: int
    module: str
    # What its nodes' names start with: the module, or else the user's function or script.
    scope: str


@dataclass(frozen=True)
class Position:
    # None when no Python code lies between the autograd engine and the op.
    site: Site | None
    is_compiled: bool
    # The backward pass was started on this thread. A device's thread has no frames but a hook's.
    is_under_engine: bool
    is_recomputing: bool


class Sites:
    def __init__(self, sources: SourceRegistry, modules: ModuleNames) -> None:
        self._sources, self._modules = sources, modules
        self._positions: dict[tuple[Any, ...], Position] = {}
        self._sites: dict[tuple[int, str], Site] = {}
        # Held, so that their ids in the keys above stay theirs.
        self._codes: dict[int, CodeType] = {}

    def position(self, start: FrameType | None, within: Site | None = None) -> Position:
        """Of the frames from `start` out to the autograd engine, put beneath those of `within`.

        This runs for every op, so it makes only a key. No frame is kept: it would keep its tensors.
        """
        key: list[Any] = [within]
        frame, module = start, None
        while frame is not None:
            code = frame.f_code
            if code is internals.BACKWARD_ENGINE:
                key.append(None)
                break
            key += (id(code), frame.f_lasti)
            if module is None and code is internals.MODULE_CALL:
                module = self._modules.known(frame.f_locals["self"]) or self._module_path(frame)
            frame = frame.f_back
        key.append(module)
        whole = tuple(key)
        if (found := self._positions.get(whole)) is None:
            found = self._positions[whole] = self._describe(start, frame, within, module)
        return found

    def _module_path(self, frame: FrameType | None) -> str:
        calls = []
        while frame is not None:
            if frame.f_code is internals.MODULE_CALL:
                calls.append(frame.f_locals["self"])
            frame = frame.f_back
        return self._modules.path(calls[::-1])

    def _describe(
        self,
        frame: FrameType | None,
        end: FrameType | None,
        within: Site | None,
        module: str | None,
    ) -> Position:
        frames: list[Frame] = []
        while frame is not None and frame is not end:
            self._codes[id(frame.f_code)] = code = frame.f_code
            frames.insert(0, (code.co_filename, frame.f_lineno or 0, code.co_qualname))
            frame = frame.f_back
        is_compiled = any(
            internals.is_compiled_code(path, function) for path, _, function in frames
        )
        is_recomputing = any(path.endswith("torch/utils/checkpoint.py") for path, _, _ in frames)
        own = [f for f in frames if not f[0].startswith(_OURS) and not f[0].endswith(_PLUMBING)]
        if within is None:
            if len(own) > 1 and own[0][0] == _STARTER:
                del own[0]
            site: Site | None = self._site(tuple(own), module or "")
        else:
            site = self._site((*within.frames, *own), module or within.module) if own else None
        return Position(site, is_compiled, end is not None, is_recomputing)

    def _site(self, frames: tuple[Frame, ...], module: str) -> Site:
        stack_id = self._sources.stack_id(frames)
        site = Site(frames, stack_id, module, module or _scope(frames))
        return self._sites.setdefault((stack_id, module), site)


def _scope(frames: tuple[Frame, ...]) -> str:
    path, _, function = ([f for f in frames if not is_library(f[0])] or frames or [("", 0, "")])[-1]
    named = [part for part in function.rpartition("<locals>.")[2].split(".") if "<" not in part]
    return ".".join(named) or Path(path).stem or "unknown"
