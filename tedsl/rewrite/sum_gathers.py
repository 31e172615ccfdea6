"""The rewrite "sum_gathers": get a few elements of a large product, wherever they lie, without holding it.

If nothing else needs the product, just those elements are computed. Otherwise they must round as the
product's own do, so each is a sum down its column, which can be taken chunk by chunk.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tedsl.analysis.access import DATA, axes_in, is_sparse, reuses_operands, whole_axis
from tedsl.autodiff.stages import Frame
from tedsl.autodiff.terms import all_in_turn
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Checked, Expr, Has, Range, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads, rewrite_all, substitute, substitute_all
from tedsl.lang import reducers
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys

_DEEPEST = 12
"""Stages that one gather looks through, so that a formula cannot grow without bound."""


def sum_gathers(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit, keys = Edit(outputs), Keys()
    needed_before = _needed_whole(edit)
    needed: set[Operation] = set()
    sums: dict[object, Tensor] = {}

    def rewritten(roots: Sequence[Expr], depth: int) -> tuple[Expr, ...]:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or not _is_gather(node) or not depth:
                return None
            op = node.tensor.op
            if not isinstance(op, ComputeOp) or op in edit.fixed:
                return None
            if op.reduction is None:
                point = dict(zip(op.axis, node.indices, strict=True))
                value = substitute(op.body[node.tensor.value_index], point)
                (new,) = rewritten((value,), depth - 1)
                return None if new is value else _still_checked(new, node)
            axes = tuple(axes_in(node))
            key = keys.of((node,), axes)
            if key not in sums and (total := _sum(node, axes, op in needed)) is not None:
                sums[key] = total
            return _still_checked(Read(sums[key], axes), node) if key in sums else None

        return rewrite_all(roots, rule, lambda node: node.has & Has.READ)

    for old, op in edit.stages():
        new = edit.rewrite(old, rewritten(op.body, _DEEPEST))
        if old in needed_before:
            needed.add(new)
    return edit.finish(carry_conditions=True)


def _is_gather(read: Read) -> bool:
    return is_sparse(axes_in(read), read.tensor.shape)


def _needed_whole(edit: Edit) -> Collection[Operation]:
    """Return the stages of which more is read than gathers take, directly or through formulas."""
    needed = {tensor.op for tensor in edit.outputs} | edit.fixed
    for op in reversed(edit.order):
        if not isinstance(op, ComputeOp) or op in edit.fixed:
            needed.update(tensor.op for tensor in op.input_tensors)
        elif op in needed or op.reduction is not None:
            needed.update(read.tensor.op for read in op.reads if not _is_gather(read))
    return needed


def _still_checked(value: Expr, read: Read) -> Expr:
    tests = (index == index for index in read.indices if index.has & Has.CHECKED)
    return fold.select(fold.conjunction(tests), value, fold.const(0, value.dtype))


def _sum(read: Read, axes: tuple[Axis, ...], is_needed: bool) -> Tensor | None:
    """Return what ``read`` gives at every point of ``axes``, and anything where it is out of bounds."""
    op = read.tensor.op
    places = [index.index if isinstance(index, Checked) else index for index in read.indices]
    if len(op.body) > 1 or read.dtype not in FLOATS or not reuses_operands(op):
        return None
    if any(x.dom.min is not ZERO or x.extent.has & Has.AXIS for x in (*axes, *op.reduce_axis)):
        return None
    if not axes or any(place.has & Has.CHECKED for place in places):
        return None
    # The reader may have a condition that keeps it in bounds, also where it looks up an index.
    tests = [_inside(each.indices, each.tensor, axes) for each in reads(places)]
    frame = Frame(axes, f"{op.name}_gathered", op.location)
    if is_needed:
        rows = [k for k, extent in enumerate(op.shape) if fold.index(extent) is not ONE][:-1]
        row = next((k for k in rows if whole_axis(read, k) is None), None)
        if row is None:
            return None
        along = Axis("k", Range(ZERO, fold.index(op.shape[row])), "reduce")
        wanted, places[row] = places[row], along
        where = all_in_turn((*tests, (along == wanted) & _inside(places, read.tensor, (*axes, along))))
        term = fold.select(where, Read(read.tensor, tuple(places)), fold.const(0, read.dtype))
        total = frame.reduce(reducers.sum.typed((read.dtype,)), term, (along,), TRUE, "")
    else:
        where, term = substitute_all(op.reduction.operands, dict(zip(op.axis, places, strict=True)))
        where = all_in_turn((*tests, _inside(places, read.tensor, axes), where))
        total = frame.reduce(op.reduction.reducer, term, op.reduce_axis, where, "")
    return frame.tensor(total)


def _inside(indices: Sequence[Expr], tensor: Tensor, axes: Sequence[Axis]) -> Expr:
    tests = ((index >= 0) & (index < extent) for index, extent in zip(indices, tensor.shape, strict=True))
    return fold.conjunction(test if test.has & DATA else simplify(test, Facts().over(axes)) for test in tests)
