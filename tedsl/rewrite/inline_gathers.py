"""The rewrite "inline_gathers": compute a gathered element again, in place of looking it up."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.expr import Checked, Expr, Has, Read
from tedsl.ir.walk import rewrite_all, substitute
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit

_DEEPEST = 8
"""Stages that one gather looks through, so that a formula cannot grow without bound."""


def inline_gathers(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where a stage picks one element from each row of an elementwise tensor, write that element's formula.

    The tensor's other readers then go through it in step, so that it can stay in the threads' registers.
    """
    edit = Edit(outputs)

    def expanded(roots: Sequence[Expr], rank: int, depth: int) -> tuple[Expr, ...]:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or node.tensor.ndim <= rank or node.tensor.op in edit.fixed:
                return None
            op, picked = node.tensor.op, [isinstance(index, Checked) for index in node.indices]
            if not any(picked) or not isinstance(op, ComputeOp) or op.reduction is not None:
                return None
            value = op.body[node.tensor.value_index]
            # An index that the formula ignores would no longer be checked.
            if any(pick and axis not in value.free for pick, axis in zip(picked, op.axis, strict=True)):
                return None
            value = substitute(value, dict(zip(op.axis, node.indices, strict=True)))
            return expanded((value,), rank, depth - 1)[0] if depth else None

        return rewrite_all(roots, rule, lambda node: node.has & Has.CHECKED)

    for old, op in edit.stages():
        if op.reduction is None:
            edit.rewrite(old, expanded(op.body, len(op.axis), _DEEPEST))
    return edit.finish()
