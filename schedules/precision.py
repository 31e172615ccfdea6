"""Which tensors of a half type can be stored in that type, with no change to their values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tedsl.ir.dtypes import HALVES, working_dtype
from tedsl.lang.precision import is_exact
from tedsl.lang.tensor import ComputeOp, ExternOp, PlaceholderOp, Tensor

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule

UNROUNDED = "unrounded"
"""The tag of a placeholder that stands for a computed tensor, which has more bits than its half type."""


def stored_dtype(schedule: Schedule, tensor: Tensor) -> str:
    """Return the type in which a GPU stores ``tensor``."""
    narrow = tensor.dtype in HALVES and tensor in exact_halves(schedule)
    return tensor.dtype if narrow else working_dtype(tensor.dtype)


def exact_halves(schedule: Schedule) -> set[Tensor]:
    """Return the half-typed tensors whose elements have no more bits than their type.

    Those are the inputs, what outside code wrote, what has been rounded, and what only copies or chooses
    among such values.
    """
    exact: set[Tensor] = set()
    for stage in schedule.stages:
        op = stage.op
        for position, tensor in enumerate(stage.origin_op.outputs):
            if tensor.dtype not in HALVES:
                continue
            is_input = isinstance(op, PlaceholderOp) and not stage._scan and op.tag != UNROUNDED
            if (
                is_input
                or isinstance(op, ExternOp)
                or (isinstance(op, ComputeOp) and is_exact(op.body[position], exact))
            ):
                exact.add(tensor)
    return exact
