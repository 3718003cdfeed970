"""What a trace was asked to do, checked before the training starts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorblame import limits
from tensorblame.errors import InvalidError

FRAMEWORKS = ("torch", "tensorflow")


@dataclass(frozen=True)
class Settings:
    """`trace` explains each."""

    run: str | None = None
    db: str | None = None
    server: str | None = None
    tags: Mapping[str, object] = field(default_factory=dict)
    framework: str | None = None
    every: int | None = None
    modules: str | None = None
    ops: str | None = None
    profile: bool = False
    values: str | None = None
    fault_values: bool = False
    stop_on_damage: bool = False
    value_bytes: int = 256 * limits.MIB
    spool_bytes: int = 1024 * limits.MIB
    exit_seconds: float = 30.0

    def __post_init__(self) -> None:
        if self.db and self.server:
            raise InvalidError("Name a database or a server, not both.")
        if self.run and (len(self.run) > limits.RUN_NAME_CHARS or not self.run.isprintable()):
            raise InvalidError(f"run: must be at most {limits.RUN_NAME_CHARS} printable characters")
        if len(self.tags) > limits.TAGS:
            raise InvalidError(f"tags: more than {limits.TAGS}")
        if self.framework not in (None, *FRAMEWORKS):
            raise InvalidError(f"framework: must be one of {', '.join(FRAMEWORKS)}")
        for name in ("every", "value_bytes", "exit_seconds"):
            if (getattr(self, name) or 0) < 0:
                raise InvalidError(f"{name}: must not be negative")
        if self.spool_bytes <= 0:
            raise InvalidError("spool_bytes: must be above zero")
        for name in ("modules", "ops", "values"):
            try:
                re.compile(getattr(self, name) or "")
            except re.error as error:
                raise InvalidError(f"{name}: not a regular expression: {error}") from None
