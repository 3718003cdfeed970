"""Reaches a server: the one that is named, or a private one on a database."""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator

import grpc

from tensorblame import limits
from tensorblame.client.credentials import open_channel
from tensorblame.errors import InvalidError, TensorblameError, UnavailableError, from_status

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
# Whatever else ends a call is the request's fault, and would end a retry too.
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
)


def named_server(db: str | None, server: str | None) -> str | None:
    """The server to use, or None for a private one. Arguments outrank the environment."""
    if db and server:
        raise InvalidError("Name a database or a server, not both.")
    return None if db else server or os.environ.get("TENSORBLAME_SERVER") or None


class Endpoint:
    """`token` and `ca_file` follow the environment if they are None, and are unset if empty."""

    def __init__(
        self,
        db: str | None = None,
        server: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        cleanup = contextlib.ExitStack()
        if not (address := named_server(db, server)):
            address, token, ca_file = cleanup.enter_context(_private_server(db)), "", ""
        self.address = address
        self.channel = open_channel(address, token, ca_file, _CHANNEL_OPTIONS)
        cleanup.callback(self.channel.close)
        self.close = weakref.finalize(self, _close, cleanup, os.getpid())

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Raises the failure of an RPC in the block as one of our errors."""
        try:
            yield
        except grpc.RpcError as error:
            if error.code() in _PASSING:
                raise UnavailableError(
                    f"The server at {self.address} is not available: {error.details()}"
                ) from None
            raise from_status(error.code().name, error.details() or error.code().name) from None


def _close(cleanup: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # In a fork, the channel and the server are still the parent's.
        cleanup.close()


@contextlib.contextmanager
def _private_server(db: str | None) -> Iterator[str]:
    # In a session of its own, so that Ctrl-C leaves it alive for the parent's last batch.
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "tensorblame.server.private"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # It does no linear algebra, and NumPy would start a thread for each core.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    owner = os.getpid()
    assert child.stdin
    assert child.stdout
    try:
        print(json.dumps(db), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            raise TensorblameError("The embedded server did not start. Its error is above.")
        answer = json.loads(line)
        if "address" not in answer:
            raise from_status(answer["status"], answer["message"])
        yield answer["address"]
    finally:
        if os.getpid() == owner:
            # A line, since a fork of this process may hold the pipe open.
            child.communicate("\n")
