"""What each debug op says about the tensor that it watches."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorblame import limits
from tensorblame.columns.codec import UNKNOWN
from tensorblame.columns.traces import Layout
from tensorblame.columns.values import measure
from tensorblame.tfdbg.tensors import dtype_name, shape_of, to_array
from tensorblame.tfdbg.v2.tensor_pb2 import Tensor

# DebugNumericSummary's vector. The tensor's dimensions follow.
_COUNTS = ("size", "nan", "negative_inf", "negative", "zero", "positive", "positive_inf")
_SUMMARY = ("initialized", *_COUNTS, "min", "max", "mean", "variance", "dtype", "rank")


def read_watch(debug_op: str, output: Tensor, row: np.void) -> tuple[Layout, NDArray[Any] | None]:
    """Writes the figures into a trace's row. Returns its layout, and its value if that came."""
    shape = shape_of(output)[: limits.DIMS]
    # A variable that is not initialized has a shape and no elements, which is not to say zeros.
    elements = output.strings if dtype_name(output.dtype) == "string" else output.content
    is_whole = elements or not math.prod(shape)
    array = to_array(output) if is_whole else None
    if debug_op == "DebugIdentity":
        if array is not None:
            measure(array, row)
        return Layout(dtype_name(output.dtype), shape), array
    if array is not None and array.ndim == 1 and array.dtype.kind in "if":
        if debug_op == "DebugNumericSummary" and len(array) >= len(_SUMMARY):
            return _read_summary(array.tolist(), row), None
        if debug_op == "DebugNanCount" and len(array):
            row["nan"] = _count(array.item(0))
    return Layout(), None


def _read_summary(vector: list[float], row: np.void) -> Layout:
    said = dict(zip(_SUMMARY, vector, strict=False))
    if said["initialized"]:
        for name in set(_COUNTS) - {"positive"}:
            row[name] = _count(said[name])
        if said["min"] <= said["max"]:  # They are +Inf and -Inf if no element is finite.
            row["min"], row["max"] = said["min"], said["max"]
    dims = vector[len(_SUMMARY) :][: limits.DIMS]
    return Layout(dtype_name(_count(said["dtype"])), tuple(map(_count, dims)))


def _count(number: float) -> int:
    return int(number) if 0 <= number < limits.LARGEST_NUMBER else UNKNOWN
