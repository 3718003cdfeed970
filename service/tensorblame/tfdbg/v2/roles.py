"""Tells losses and gradients in a dump by the ops that use them, since no event says so."""

import re

_UPDATE = re.compile(r"Assign(Add|Sub)VariableOp|Resource(Sparse)?Apply\w+|ResourceScatter\w+")
# What a traced function returns passes through one of these, which itself is never traced.
_RESULT = re.compile(r"Identity(_\d+)?")


def updates_a_variable(op_type: str, is_training: bool) -> bool:
    """Its inputs count as gradients. Outside training, an assignment may well store a mask."""
    return bool(_UPDATE.fullmatch(op_type)) or (op_type == "AssignVariableOp" and is_training)


def is_result(op_name: str) -> bool:
    """A scalar result of a training step counts as a loss."""
    return bool(_RESULT.fullmatch(op_name))
