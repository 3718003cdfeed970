"""Carries a spool's batches to its server.

A traced process runs this as a child, which keeps gRPC away from the training's GIL and forks, and
delivers what is on disk even if the training is killed.
"""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from tensorblame.client.endpoint import Endpoint
from tensorblame.client.spool import Spool
from tensorblame.client.uploader import Uploader
from tensorblame.errors import ConflictError, InvalidError, TensorblameError, UnavailableError
from tensorblame.text import printable
from tensorblame.v1 import events_pb2 as events

# Each look at the spool can interrupt a training that uses every core.
_POLL_SECONDS = 0.5
# A server that is overloaded, or has lost its database, is not helped by quick retries.
_AWAY_SECONDS = 1.0
# Once the training has ended, an absent server is not worth the whole deadline.
_LAST_TRIES_SECONDS = 5


def carry(spool: Spool, uploader: Uploader, warn: Callable[[str], None]) -> int:
    """Sends and deletes the batches that are waiting. Returns how many were stored."""
    stored = 0
    for path in spool.waiting():
        try:
            uploader.send(events.Batch.FromString(path.read_bytes()))
        except FileNotFoundError:
            continue  # Another courier was quicker.
        except (DecodeError, InvalidError, ConflictError) as error:
            warn(f"A batch cannot be stored, and is kept as {spool.refuse(path)}: {error}")
        else:
            path.unlink(missing_ok=True)
            stored += 1
    return stored


def _follow(spool: Spool, uploader: Uploader) -> None:
    """Until the parent writes a line or dies, and then until all is sent."""
    ended: float | None = None
    is_away = False
    while True:
        pause = _AWAY_SECONDS if is_away else _POLL_SECONDS
        if ended is not None:
            time.sleep(pause)
        elif select.select([sys.stdin], [], [], pause)[0]:
            ended = time.monotonic()
        try:
            carry(spool, uploader, _warn)
        except UnavailableError as error:
            if not is_away:
                _warn(f"{error} Events wait in {spool.folder}.")
            is_away = True
            if ended is not None and time.monotonic() > ended + _LAST_TRIES_SECONDS:
                return
        else:
            is_away = False
            if ended is not None:
                spool.remove_if_empty()
                return


def _warn(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"tensorblame: {printable(message)}", file=sys.stderr, flush=True)


def main(folder: str) -> None:
    # Where cores are few, the training comes first. An embedded server inherits this.
    os.nice(10)
    spool = Spool(Path(folder))
    try:
        target = spool.target()
        with contextlib.closing(Endpoint(target.db, target.server)) as endpoint:
            _follow(spool, Uploader(endpoint, patience=0))
    except TensorblameError as error:  # Such as a refused token, which no retry would cure.
        _warn(f"{error} Events wait in {spool.folder}.")


if __name__ == "__main__":
    main(sys.argv[1])
