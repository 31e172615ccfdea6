"""Give stages other axes. The old stage becomes a view of the new, and views are folded into readers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tedsl.analysis.access import DATA, stays_inside
from tedsl.autodiff.controls import Recompute
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import TRUE, ZERO, Axis, Binary, Expr, Range, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify_all
from tedsl.ir.walk import post_order, rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.edit import Edit

_LARGEST_INDEX = 40
"""Nodes. Past that, composed index maps cost more to simplify and to run than a stored copy does."""


class Change(NamedTuple):
    """A change of variables: each old axis in terms of the new ones, and the reverse.

    Points of the new axes where ``inside`` fails stand for no old point, and are never read.
    """

    old: Mapping[Axis, Expr]
    new: Mapping[Axis, Expr]
    inside: Expr = TRUE


Changes = Mapping[Operation, Sequence[Change]]


def axis_like(axis: Axis, extent: Expr, suffix: str = "") -> Axis:
    return Axis(axis.name + suffix, Range(ZERO, extent), axis.kind)


def reindex(outputs: Sequence[Tensor], changes: Changes) -> Sequence[Tensor]:
    """Apply ``changes``, which must leave the shapes of the outputs alone, and fold every view."""
    edit = Edit(outputs)
    for old, op in edit.stages():
        if old in changes:
            new, indices = _changed(op, changes[old])
            if _is_view(new):
                edit.inline(old, substitute_all(new.body, dict(zip(new.axis, indices, strict=True))))
            elif any(axis.kind == "spatial" for change in changes[old] for axis in change.old):
                edit.inline(old, [Read(tensor, indices) for tensor in new.outputs])
            else:
                edit.rewrite(old, new.body)
            continue
        if op is not old:
            op = edit.rewrite(old, _tidy(op.body, (*op.axis, *op.reduce_axis)))
        if _is_view(op):
            edit.inline(old, op.body)
    return edit.finish(carry_conditions=True)


def _is_view(op: ComputeOp) -> bool:
    if op.gradient_rule is Recompute or not all(isinstance(value, Read) for value in op.body):
        return False
    indices = [index for value in op.body for index in value.operands]
    return not any(index.has & DATA for index in indices) and len(post_order(indices)) <= _LARGEST_INDEX


def _changed(op: ComputeOp, changes: Sequence[Change]) -> tuple[ComputeOp, tuple[Expr, ...]]:
    """Return the new stage, and the indices in it of the element at the old one's axes."""
    old = {axis: value for change in changes for axis, value in change.old.items()}
    new = {axis: value for change in changes for axis, value in change.new.items()}
    spatial, reduced = _replaced(op.axis, changes), _replaced(op.reduce_axis, changes)
    reduction = op.reduction
    values = substitute_all(op.body if reduction is None else reduction.operands, old)
    # A spatial point outside the old domain may hold anything, as long as computing it is safe.
    is_safe = all(each.inside is TRUE for each in changes) or stays_inside(values, (*spatial, *reduced))
    inside = fold.conjunction(
        each.inside for each in changes if not is_safe or next(iter(each.new)).kind == "reduce"
    )
    if reduction is None:
        body = [fold.select(inside, value, fold.const(0, value.dtype)) for value in values]
    else:
        where, *terms = values
        where = fold.select(inside, where, False) if where.has & DATA else inside & where
        body = [Reduce(reduction.reducer, tuple(terms), reduced, where, k) for k in range(len(op.body))]
    changed = op.revised(
        axis=spatial,
        shape=tuple(as_extent(axis.extent, op.name) for axis in spatial),
        body=_tidy(body, (*spatial, *reduced)),
        tag=tag.INJECTIVE if op.tag in (tag.ELEMWISE, tag.BROADCAST) else op.tag,
    )
    return changed, tuple(new.get(axis, axis) for axis in spatial)


def _replaced(axes: Sequence[Axis], changes: Sequence[Change]) -> tuple[Axis, ...]:
    """The new axes of a change take the place of the first of its old ones."""
    successors = {axis: change.new for change in changes for axis in change.old}
    return tuple(dict.fromkeys(new for axis in axes for new in successors.get(axis, (axis,))))


def _tidy(body: Sequence[Expr], axes: Sequence[Axis]) -> tuple[Expr, ...]:
    facts = Facts().over(axes)

    def covers_all(node: Expr) -> Expr | None:
        """The gradient of two slices that make a whole exists where one or the other does."""
        if isinstance(node, Binary) and node.operator == "|" and node.dtype == BOOL and not node.has & DATA:
            return TRUE if facts.assuming(~node.left).proves(node.right) else None
        return None

    return rewrite_all(simplify_all(body, facts), covers_all)
