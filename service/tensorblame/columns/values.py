"""A tensor's elements: the figures that they give, and the bytes in which they are stored."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorblame.v1 import events_pb2 as events


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """The same numbers in a type that plain NumPy knows, for bfloat16 and its kin."""
    extension_type = array.dtype.isbuiltin == 2
    return array.astype(np.float32) if extension_type else array


def measure(array: NDArray[Any], row: np.void) -> None:
    """Writes an array's figures into its trace's row."""
    array = widened(array)
    row["size"] = array.size
    if array.dtype.kind not in "biufc":
        return
    # The modulus of a finite complex number can overflow, so its parts are judged.
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    unclaimed = np.ones(array.shape, np.bool_)
    for name, test in (
        ("nan", np.isnan),
        ("negative_inf", np.isneginf),
        ("positive_inf", np.isposinf),
    ):
        found = unclaimed & np.logical_or.reduce([test(part) for part in parts])
        row[name] = np.count_nonzero(found)
        unclaimed &= ~found
    finite = array[unclaimed]
    row["health"] = events.HEALTH_FINITE if finite.size == array.size else events.HEALTH_NON_FINITE
    row["zero"] = np.count_nonzero(finite == 0)
    if array.dtype.kind != "c":
        row["negative"] = np.count_nonzero(finite < 0)
        if finite.size:
            row["min"], row["max"] = finite.min(), finite.max()


def to_npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, widened(array), allow_pickle=False)
    return buffer.getvalue()


def from_npy(data: bytes) -> NDArray[Any]:
    array: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    return array
