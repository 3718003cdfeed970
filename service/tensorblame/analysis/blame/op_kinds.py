"""What blame needs to know about op types, in PyTorch's and in TensorFlow's names."""

import enum
import functools
import re


class OpKind(enum.Enum):
    """Each value is a pattern for a type in lower case, with no underscores."""

    # Data comes in here.
    ENTRY = (
        r"input|liftfresh(copy)?|placeholder\w*|iteratorgetnext\w*|optionalgetvalue|eagerconst|arg"
    )
    VARIABLE = r"readvariableop|resourcegather|variable(v2)?"
    # Made by capture, for memory that changed where no op was seen to write it.
    UNSEEN = r"read|unobserved"
    # Made by capture, for the tensors that it checks in every step.
    VITAL = r"loss|gradient|weight"
    # They copy values, and so can be given a constant to write but cannot compute an infinity.
    CONSTANT = r"const|fill|select(v2)?|where|pad(v2)?|tensorscatterupdate"
    COLLECTIVE = r"c10d.*"
    # Values cross between graphs here, with no edge to show it.
    CALL = (
        r"inference.*|forward.*|backward.*|(stateful)?partitionedcall|(stateless)?(while|if|case)"
    )
    SOFTMAX = r".*(softmax|attention|logsumexp)(?!.*(backward|grad)).*"
    # Each result mixes many elements, so one infinity spoils them all and masks nothing.
    PRODUCT = r"(b?add)?b?m[mv]|(batch)?matmul(v\d)?|linear|dot|einsum|conv(olution|\dd)"
    LOG = r"log(2|10|1p)?|xlogy|logit"
    ROOT = r"r?sqrt|pow|acosh?|asin|atanh|erfinv"
    DIVISION = (
        r"(real|true|floor|addc)?div(ide)?|reciprocal|inv|remainder|fmod|floormod"
        r"|mean|var|std|nllloss.*|fusedadam.*|resourceapply.*"
    )
    OTHER = r".*"


# Finite at a point where their slope is not.
STEEP = re.compile(r"sqrt|pow|.*norm|std.*|acosh?|asin|atan2|c?dist|hypot|angle|log.*|xlogy", re.I)


@functools.lru_cache(maxsize=4096)
def kind_of(op_type: str) -> OpKind:
    plain = op_type.lower().replace("_", "").removeprefix("foreach")
    return next(kind for kind in OpKind if re.fullmatch(kind.value, plain, re.DOTALL))
