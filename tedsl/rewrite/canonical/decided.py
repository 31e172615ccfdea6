"""Drop the tests of indices that a stage's ranges decide, such as those left by a gather with ``arange``."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.regions import is_index_test
from tedsl.ir.expr import TRUE, Const, Expr, Has, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.walk import rewrite_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit


def decide_tests(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    for old, op in edit.stages():
        body = _decided(op) if op.body[0].has & (Has.SELECT | Has.REDUCE) else op.body
        if _is_true_somewhere(body[0]):
            edit.inline(old, (TRUE,))
        else:
            edit.rewrite(old, body)
    return edit.finish()


def _decided(op: ComputeOp) -> tuple[Expr, ...]:
    domain = Facts().over((*op.axis, *op.reduce_axis))
    return rewrite_all(op.body, lambda node: domain.decide(node) if is_index_test(node) else None)


def _is_true_somewhere(value: Expr) -> bool:
    """Whether it asks if any of some points passes a test that they all pass."""
    if not isinstance(value, Reduce) or value.reducer.operator not in ("max", "|"):
        return False
    has_points = all(isinstance(axis.extent, Const) and axis.extent.value > 0 for axis in value.axes)
    return has_points and value.where is TRUE and value.values[0] is TRUE
