"""The rewrite "recompute_views": compute a product again for the readers that cannot keep step with it.

No chunk of ``s`` serves ``s * s.T``, or the block ``s[n:, :n]``. Each such view becomes a product of its own,
with the formulas on the way to it, in its reader's axes.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from tedsl.analysis.access import is_sparse, nominal_size, nonunit, reuses_operands, strided, whole_axis
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import ONE, ZERO, Axis, Binary, Expr, Has, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import post_order, reads, rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import Keys

_MOST_COPIES = 64

_Reached = set[tuple[Operation, bool]]
"""Stages whose very values a formula may show, each with whether that is by way of a maximum or a pick."""


def recompute_views(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit, copies = Edit(outputs), _Copies()
    for old, op in edit.stages():
        copies.note(edit.rewrite(old, copies.in_step(op)))
    results = edit.finish(carry_conditions=True)
    if len(copies.originals) > _MOST_COPIES or _compares_copies(results, copies.originals):
        return outputs
    return results


class _Copies:
    def __init__(self) -> None:
        self.large: set[Operation] = set()
        """Products that are larger than their operands, and the formulas of those."""
        self.originals: dict[Operation, Operation] = {}
        self._keys = Keys()
        self._stages: dict[object, ComputeOp] = {}

    def note(self, op: ComputeOp) -> None:
        if op.reduction is None:
            is_large = any(self._axes(read) for read in op.reads)
        else:
            size = nominal_size(op.shape)
            is_large = reuses_operands(op) and all(nominal_size(x.tensor.shape) < size for x in op.reads)
        if is_large and len(op.body) == 1 and not any(x.extent.has & Has.AXIS for x in op.reduce_axis):
            self.large.add(op)
            self._stages.setdefault(self._keys.of(op.body, op.axis), op)

    def _axes(self, read: Read) -> list[Axis]:
        """If ``read`` is a view of a large stage, return the axis that runs along each dimension."""
        if read.tensor.op not in self.large:
            return []
        pairs = zip(read.indices, read.tensor.shape, strict=True)
        lines = [strided(index) for index, extent in pairs if fold.index(extent) is not ONE]
        axes = [line.axis for line in lines if line and line.axis.dom.min is ZERO]
        is_view = len(set(axes)) == len(lines) and not any(axis.extent.has & Has.AXIS for axis in axes)
        is_view = is_view and not any(index.has & Has.CHECKED for index in read.indices)
        return axes if is_view and not is_sparse(axes, read.tensor.shape) else []

    def in_step(self, op: ComputeOp) -> Sequence[Expr]:
        """Return the body of ``op`` with copies for the views whose rows are not the rows of the others."""
        views = {read: axes for read in op.reads if (axes := self._axes(read))}
        places = {axis: k for k, axis in enumerate((*op.axis, *op.reduce_axis))}
        done: dict[Expr, Expr] = {}
        for read, axes in views.items():
            rivals = [each for each in views.values() if set(each) == set(axes)]
            order = min(rivals, key=lambda each: [places[axis] for axis in each])
            has_rows = any(whole_axis(read, k) is axes[0] for k in range(len(read.indices)))
            if order[0] is not axes[0] or not has_rows:
                done[read] = self._copy(read, order)
        return rewrite_all(op.body, done=done) if done else op.body

    def _copy(self, read: Read, order: Sequence[Axis]) -> Expr:
        if len(self.originals) > _MOST_COPIES:
            return read
        op = read.tensor.op
        axes = spatial_axes([axis.extent for axis in order], [axis.name for axis in order])
        facts = Facts().over(axes)
        places = substitute_all(read.indices, dict(zip(order, axes, strict=True)))
        bounds = ((place >= 0) & (place < extent) for place, extent in zip(places, op.shape, strict=True))
        inside = simplify(fold.conjunction(bounds), facts)
        summed = tuple(Axis(axis.name, axis.dom, "reduce") for axis in op.reduce_axis)
        point = dict(zip((*op.axis, *op.reduce_axis), (*places, *summed), strict=True))
        if op.reduction is None:
            (value,) = substitute_all(op.body, point)
            value = simplify(fold.select(inside, value, fold.const(0, read.dtype)), facts)
            views = (each for each in reads((value,)) if set(self._axes(each)) == set(axes))
            (value,) = rewrite_all((value,), done={each: self._copy(each, axes) for each in views})
        else:
            where, term = substitute_all(op.reduction.operands, point)
            where, term = simplify_all((fold.select(inside, where, False), term), facts.over(summed))
            value = Reduce(op.reduction.reducer, (term,), summed, where, 0)
        key = self._keys.of((value,), axes)
        if key not in self._stages or len(self._stages[key].axis) != len(axes):
            copy = op.revised(
                axis=axes,
                shape=tuple(as_extent(axis.extent, op.name) for axis in axes),
                body=(value,),
                tag=tag.COMM_REDUCE if summed else tag.INJECTIVE,
            )
            self._stages[key] = copy
            self.large.add(copy)
        found = self._stages[key]
        if found is not op:
            self.originals[found] = self.originals.get(op, op)
        return Read(found.output(0), tuple(order))


def _compares_copies(outputs: Sequence[Tensor], originals: Mapping[Operation, Operation]) -> bool:
    """Whether a test such as ``x == x.max()`` would meet two copies of a value, which may round unalike."""
    watched = {*originals, *originals.values()}
    reached: dict[Operation, _Reached] = collections.defaultdict(set)

    def reach(value: Expr) -> _Reached:
        return {
            (source, is_picked or any(index.has & Has.READ for index in read.indices))
            for read in reads((value,))
            for source, is_picked in reached[read.tensor.op]
        }

    def differ(left: Iterable[Operation], right: Iterable[Operation]) -> bool:
        a, b = set(left), set(right)
        shared = {originals.get(op, op) for op in a} & {originals.get(op, op) for op in b}
        return any(originals.get(op, op) in shared for op in a ^ b)

    for op in topological_order(tensor.op for tensor in outputs) if originals else ():
        for node in post_order(op.expressions):
            if isinstance(node, Binary) and node.dtype == BOOL and node.left.dtype in FLOATS:
                left, right = reach(node.left), reach(node.right)
                both = left | right
                if differ((x for x, _ in left), (x for x, _ in right)) or differ(
                    (x for x, is_picked in both if is_picked), (x for x, is_picked in both if not is_picked)
                ):
                    return True
        reduction = op.reduction if isinstance(op, ComputeOp) else None
        if reduction is None or reduction.reducer.operator != "+":
            is_picked = reduction is not None and bool(nonunit(reduction.axes))
            reached[op] = {(x, was or is_picked) for value in op.expressions for x, was in reach(value)}
        if op in watched:
            reached[op].add((op, False))
    return False
