"""Something scarce, such as bytes or turns, which calls queue for."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorblame import limits
from tensorblame.errors import UnavailableError
from tensorblame.server.calls import Call

_POLL_SECONDS = 0.25


@dataclass(eq=False)
class _Claim:
    amount: int
    caller: str | None
    granted: threading.Event = field(default_factory=threading.Event)


class Budget:
    """First come, first served, but one token's name gets only its share, and others pass it."""

    def __init__(self, total: int, what: str) -> None:
        self.total, self._what = total, what
        self._share = int(total * limits.TOKEN_SHARE)
        self._lock = threading.Lock()
        self._queue: list[_Claim] = []
        self._by_caller: Counter[str | None] = Counter()
        self.used = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @contextlib.contextmanager
    def take(self, call: Call, amount: int = 1, *, wait: bool = True) -> Iterator[None]:
        """Waits until there is room or the call is cancelled. Without `wait`, it is refused."""
        claim = _Claim(amount, call.caller)
        with self._lock:
            if wait:
                self._queue.append(claim)
                self._advance()
            elif self.used + amount > self.total:
                raise self._refusal("The server", self.total)
            elif self._is_over_share(claim):
                raise self._refusal(f"The token of {claim.caller}", self._share)
            else:
                self._grant(claim)
        try:
            while not claim.granted.wait(_POLL_SECONDS):
                call.cancellation.check()
            yield
        finally:
            with self._lock:
                if claim.granted.is_set():
                    self.used -= amount
                    self._by_caller[claim.caller] -= amount
                else:
                    self._queue.remove(claim)
                self._advance()

    def _advance(self) -> None:
        for claim in self._queue[:]:
            if self._is_over_share(claim):
                continue
            if self.used + claim.amount > self.total:
                return
            self._queue.remove(claim)
            self._grant(claim)

    def _grant(self, claim: _Claim) -> None:
        self.used += claim.amount
        self._by_caller[claim.caller] += claim.amount
        claim.granted.set()

    def _is_over_share(self, claim: _Claim) -> bool:
        return bool(claim.caller) and self._by_caller[claim.caller] + claim.amount > self._share

    def _refusal(self, who: str, most: int) -> UnavailableError:
        return UnavailableError(f"{who} is at its limit of {most:,} {self._what}. Try again.")
