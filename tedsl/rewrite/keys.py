"""Keys that are equal for two expressions which differ only in the identity of their axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tedsl.ir.expr import ONE, ZERO, Axis, Expr, Range, Reduce, Var
from tedsl.ir.walk import substitute_all


class Keys:
    """Makes keys, and keeps alive the nodes whose identity they hold."""

    def __init__(self) -> None:
        self._numbers: dict[Expr, int] = {}

    def of(self, values: Sequence[Expr], axes: Sequence[Axis]) -> tuple[object, ...]:
        """Return the key of ``values`` over ``axes``. Axes of length 1 do not count."""
        first = values[0]
        reducer = None
        moving = [axis for axis in axes if axis.extent is not ONE]
        rank = len(moving)
        if isinstance(first, Reduce):
            reducer, values, moving = first.reducer, first.operands, [*moving, *first.axes]
        point: dict[Expr, Expr] = {axis: axis.dom.min for axis in axes}
        point.update((axis, _variable(position)) for position, axis in enumerate(moving))
        nodes = (*substitute_all(values, point), *(bound for axis in moving for bound in axis.dom))
        return reducer, rank, *(self._numbers.setdefault(node, len(self._numbers)) for node in nodes)


@functools.cache
def _variable(position: int) -> Var:
    return Var(f"axis{position}")


def corresponding(axes: Sequence[Axis], others: Sequence[Axis]) -> tuple[Expr, ...]:
    """Return the indices into a stage over ``others`` of the element that an equal one has at ``axes``."""
    moving = (axis for axis in axes if axis.extent is not ONE)
    return tuple(ZERO if other.extent is ONE else next(moving) for other in others)


def same_range(a: Range, b: Range) -> bool:
    return a.min is b.min and a.extent is b.extent
