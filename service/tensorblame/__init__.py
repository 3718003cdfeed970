"""git blame for tensors. The names here are the public Python interface; submodules are not."""

from tensorblame.client.analyzer import Client, connect
from tensorblame.client.writer import Writer
from tensorblame.errors import (
    ConflictError,
    InvalidError,
    NotFoundError,
    TensorblameError,
    UnavailableError,
)

__all__ = [
    "Client",
    "ConflictError",
    "InvalidError",
    "NotFoundError",
    "TensorblameError",
    "UnavailableError",
    "Writer",
    "connect",
]
