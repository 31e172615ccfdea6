"""Small compositions of primitives that leave no step in the trace when there is nothing to do."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.expr import Axis
from tedsl.schedules.stage import Stage


def order_first(stage: Stage, first: Sequence[Axis]) -> None:
    """Make ``first`` the outermost loops, and keep the others in their order."""
    chosen = set(first)
    order = [*first, *(leaf for leaf in stage.leaf_iter_vars if leaf not in chosen)]
    if any(new is not old for new, old in zip(order, stage.leaf_iter_vars, strict=True)):
        stage.reorder(*order)


def fused(stage: Stage, axes: Sequence[Axis]) -> Axis:
    return axes[0] if len(axes) == 1 else stage.fuse(*axes)
