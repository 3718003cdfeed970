"""Measures tensors. On an accelerator the figures stay there until `fetch`."""

import array
import logging
import math
from collections.abc import Callable

import torch
from torch import aminmax, float32

from tensorblame.capture.torch.memory import distinct_elements

logger = logging.getLogger("tensorblame")

# Least and greatest finite element; counts of NaN, -inf and +inf; how many elements were counted.
# A list, since traces hold it before a device has filled it in.
Figures = list[float]

UNMEASURED: Figures = [math.nan, math.nan, -1, -1, -1, 1]
FINITE: Figures = [math.nan, math.nan, 0, 0, 0, 1]

Kernel = Callable[[torch.Tensor, torch.Tensor, int], None]

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NO_FIGURES_YET = (math.inf, -math.inf, 0, 0, 0)
_TABLE_ROWS = 4096
_MINUS_INF = -math.inf
# Reading a figure on the CPU waits for nothing.
_CPU_IS_FREE = True


def is_bad(figures: Figures) -> bool:
    return figures[2] > 0 or figures[3] > 0 or figures[4] > 0


class Meter:
    def __init__(self, wait: bool = False) -> None:
        """With `wait`, figures are known at once on every device, at the price of a sync each."""
        self.wait = wait
        self._devices: dict[torch.device, DeviceTable] = {}
        # The usual tensor's two ends land here, which saves making and reading two tensors.
        self._ends = array.array("f", (0, 0))
        with torch.inference_mode(False):
            self._end_tensors = torch.frombuffer(self._ends, dtype=float32).unbind()

    def measure(self, tensor: torch.Tensor) -> Figures:
        """`tensor` is one that `readable` gave."""
        if not tensor.numel():
            return FINITE
        if not tensor.is_contiguous():
            tensor = distinct_elements(tensor)
        if tensor.dtype is float32 and tensor.is_cpu and _CPU_IS_FREE:
            aminmax(tensor, out=self._end_tensors)
            low, high = self._ends
            return _from_ends(tensor, low, high)
        if tensor.dtype not in _FLOATS and tensor.dtype not in _INTEGERS:
            if tensor.is_complex():
                tensor = _worse_part(tensor)
            elif not tensor.is_floating_point():
                return FINITE
            else:  # The 8-bit floats have few kernels of their own.
                tensor = tensor.float()
        if self.wait or (tensor.is_cpu and _CPU_IS_FREE):
            return _from_ends(tensor, *(end.item() for end in aminmax(tensor)))
        if (table := self._devices.get(tensor.device)) is None:
            table = self._devices[tensor.device] = DeviceTable(tensor.device)
        return table.measure(tensor)

    def fetch(self) -> None:
        for table in self._devices.values():
            table.fetch()


class DeviceTable:
    """Rows of figures on one device, which come to the host in one copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._kernel = _fused_kernel(device) or count_into
        self._tables: list[torch.Tensor] = []
        self._promised: list[Figures] = []
        self._blank = torch.stack(
            [torch.full((), value, dtype=self._dtype, device=device) for value in _NO_FIGURES_YET]
        )

    def measure(self, tensor: torch.Tensor) -> Figures:
        number, row = divmod(len(self._promised), _TABLE_ROWS)
        if number == len(self._tables):
            with torch.inference_mode(False):  # It outlives whatever mode this op runs in.
                self._tables.append(self._blank.repeat(_TABLE_ROWS, 1))
        self._kernel(tensor, self._tables[number], row)
        self._promised.append(figures := [*UNMEASURED[:-1], tensor.numel()])
        return figures

    def fetch(self) -> None:
        if not self._promised:
            return
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # Ops may have run on any stream.
        rows = torch.cat(self._tables)[: len(self._promised)]
        for table in self._tables:
            table.copy_(self._blank)
        for figures, row in zip(self._promised, rows.tolist(), strict=True):
            figures[:-1] = _tidied(row)
        self._promised.clear()


def count_into(tensor: torch.Tensor, table: torch.Tensor, row: int) -> None:
    """For any device, in several passes and with no sync."""
    table[row] = torch.stack([figure.to(table.dtype) for figure in _all_figures(tensor)])


def _all_figures(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not tensor.is_floating_point():
        return [*aminmax(tensor), *[tensor.new_zeros(())] * 3]
    return [
        tensor.nan_to_num(math.inf, math.inf, math.inf).amin(),
        tensor.nan_to_num(-math.inf, -math.inf, -math.inf).amax(),
        *(test(tensor).count_nonzero() for test in (torch.isnan, torch.isneginf, torch.isposinf)),
    ]


def _from_ends(tensor: torch.Tensor, low: float, high: float) -> Figures:
    """Its two ends tell a sound tensor from a bad one, since a NaN takes over both."""
    if low > _MINUS_INF and high < math.inf:
        return [low, high, 0, 0, 0, 1]
    if low == _MINUS_INF < high < math.inf:  # Masked, as in every attention layer.
        low = tensor.nan_to_num(neginf=math.inf).amin().item()
        return [low, high, 0, tensor.isneginf().count_nonzero().item(), 0, tensor.numel()]
    return [*_tidied([figure.item() for figure in _all_figures(tensor)]), tensor.numel()]


def _tidied(row: list[float]) -> list[float]:
    """A tensor with no finite element has no range."""
    return row if row[0] <= row[1] else [math.nan, math.nan, *row[2:]]


def _worse_part(tensor: torch.Tensor) -> torch.Tensor:
    """For each complex element, a real one that is NaN or infinite if it is."""
    real, imaginary = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor).unbind(-1)
    return torch.where(real.isnan() | imaginary.isfinite(), real, imaginary)


def _fused_kernel(device: torch.device) -> Kernel | None:
    if device.type != "cuda":
        return None
    try:
        from tensorblame.capture.torch.triton_meter import count_into as fused

        # Triton needs a C compiler and a GPU that it supports. Only a launch shows both.
        fused(torch.ones(1, device=device), torch.ones(1, 5, dtype=torch.float64, device=device), 0)
    except Exception as error:
        logger.warning("tensorblame: Triton does not work here, so tracing is slower: %s", error)
        return None
    return fused
