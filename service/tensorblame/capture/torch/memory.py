"""Finds the memory that holds a tensor's values, if it is safe to read."""

from typing import NamedTuple

import torch

from tensorblame.capture.torch import internals

_USUAL = (torch.Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Extent(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    start: int
    end: int
    # Of these, how many are the tensor's. Fewer if it has gaps.
    used: int


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """A plain strided tensor with its values: itself, its local shard, or a sparse one's values."""
    if type(tensor) not in _USUAL:
        if internals.has_own_dispatch(tensor):
            shard = internals.local_shard(tensor)
            return None if shard is tensor else readable(shard)
        if torch.nn.parameter.is_lazy(tensor):
            return None
        with internals.without_torch_function():
            tensor = tensor.as_subclass(torch.Tensor)
    if tensor.layout is not torch.strided:
        return readable(internals.sparse_values(tensor)) if tensor.layout in _SPARSE else None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or internals.is_lazy(tensor):
        return None
    return tensor


def extent(tensor: torch.Tensor) -> Extent:
    width = tensor.element_size()
    start = int(tensor.storage_offset()) * width
    if tensor.is_contiguous():
        size = tensor.nbytes
        return tuple.__new__(Extent, (start, start + size, size))  # Skips a Python call.
    last, count = 0, 1
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (length - 1) * stride
        count *= length if stride else 1
    return Extent(start, start + (last + 1) * width, count * width)


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Each element once, however it was expanded, and flat if that needs no copy."""
    if tensor.is_contiguous():
        return tensor
    axes = sorted((s, n) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s)[::-1]
    return tensor.as_strided([length for _, length in axes], [stride for stride, _ in axes])
