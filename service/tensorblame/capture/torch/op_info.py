"""What an op reads and writes, worked out once from its schema."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tensorblame.capture.torch import internals


class Kind(enum.Enum):
    COMPUTE = enum.auto()
    # Its result is another look at memory that it does not touch.
    VIEW = enum.auto()
    # Its result is uninitialised.
    BLANK = enum.auto()
    # Where a list or a NumPy array becomes a tensor.
    LIFT = enum.auto()
    # It returns before its result is written.
    COLLECTIVE = enum.auto()
    IGNORED = enum.auto()


_BLANK = re.compile(r"(new_)?empty(_like|_strided|_permuted|_quantized)?|resize_(as_)?")
# These look at no more than the shape of their first argument.
_OVERWRITES = re.compile(
    r"\w+_like|new_\w+|(_foreach_)?(copy|zero)_|fill_?"
    r"|(normal|uniform|random|bernoulli|exponential|geometric|cauchy|log_normal)_"
)
# These write a scalar argument into their result as it is.
_FILLS = re.compile(r"(masked_|index_)?fill(_diagonal)?_?|(new_)?full(_like)?|scalar_tensor|"
                    r"constant_pad_nd|scatter_?|threshold_?")  # fmt: skip
_IGNORED = re.compile(r"wait_tensor|_wrap_tensor_autograd|record_stream|is_\w+|sym_\w+")
# Batch norm updates these without saying so in its schema.
_UNDECLARED_WRITES = ("running_mean", "running_var")

# Position and keyword.
Argument = tuple[int, str]


@dataclass(frozen=True, slots=True, eq=False)
class OpInfo:
    op: Any
    # The quickest way to call it.
    run: Callable[..., Any]
    name: str
    kind: Kind
    reads: tuple[Argument, ...] | None = None  # None for all.
    writes: tuple[Argument, ...] = ()
    scalars: tuple[Argument, ...] = ()
    is_fill: bool = False
    # It is many ops in one, over lists: its nth result comes from the nth of each list.
    is_listwise: bool = False


def op_info(op: Any) -> OpInfo:
    schema = getattr(op, "_schema", None)
    if schema is None:  # A higher-order op, such as `cond`.
        return OpInfo(op, op, op.name(), Kind.COMPUTE)
    namespace, _, name = schema.name.partition("::")
    kind = _kind(op, namespace, name)
    reads, writes, scalars = [], [], []
    for place, argument in enumerate(schema.arguments):
        key = (place, argument.name)
        if "Tensor" not in str(argument.type):
            scalars.append(key)
            continue
        declared = argument.alias_info is not None and argument.alias_info.is_write
        if (
            declared
            or (argument.name in _UNDECLARED_WRITES and "backward" not in name)
            or (namespace == "c10d" and place == 0 and name.endswith("_"))
        ):
            writes.append(key)
        if not argument.is_out and not (place == 0 and _OVERWRITES.fullmatch(name)):
            reads.append(key)
    return OpInfo(
        op,
        internals.unwrapped(op),
        name if namespace == "aten" else f"{namespace}.{name}",
        kind,
        tuple(reads),
        tuple(writes),
        tuple(scalars),
        is_fill=bool(_FILLS.fullmatch(name)),
        is_listwise="_foreach_" in name or name.startswith("_fused_"),
    )


def _kind(op: Any, namespace: str, name: str) -> Kind:
    if namespace in ("profiler", "prim") or _IGNORED.fullmatch(name):
        return Kind.IGNORED
    if "c10d" in namespace:
        return Kind.COLLECTIVE
    if name.startswith("lift_fresh"):
        return Kind.LIFT
    if _BLANK.fullmatch(name):
        return Kind.BLANK
    if (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or name.startswith(("_unsafe_view", "unsafe_"))
    ):
        return Kind.VIEW
    return Kind.COMPUTE
