"""The rewrite "compact_rows": do no costly work on rows that a mask in the data discards.

The rows that the mask keeps, such as those whose label is not ignored, are gathered. The stages that only
those rows need then have just as many rows, a size that the kernel counts when it starts.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl import ops
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import ZERO, Axis, Count, Expr, Has, Range, Read, Reduce
from tedsl.ir.walk import rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import ComputeOp, Operation, ScatterOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.masked_rows import MaskedRows, find_masked_rows, typical_size


def compact_rows(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    region = find_masked_rows(edit)
    return _Compaction(region, edit).finish() if region else outputs


class _Compaction:
    def __init__(self, region: MaskedRows, edit: Edit) -> None:
        self.region, self.mask, self.edit = region, region.mask, edit
        row, test = self.mask.row, self.mask.test
        self.count = Count("kept_rows", row, test, typical_size([row.extent]))
        (own,) = spatial_axes([row.extent], ["row"])
        kept = define((own,), (fold.cast(self.mask.at(own), INDEX),), "is_kept").output(0)
        self.ranks = ops.cumsum(kept)
        """How many rows are kept up to each one, and with it."""
        self.order = self._positions()
        self.compact: dict[Operation, Operation] = {}

    def _positions(self) -> Tensor:
        row = Axis("row", self.mask.row.dom, "reduce")
        base = define(spatial_axes([self.count]), (ZERO,), "kept_positions", tag.ELEMWISE).output(0)
        return ScatterOp(
            name="kept_positions",
            shape=base.shape,
            dtypes=(INDEX,),
            base=base,
            axis=(),
            reduce_axis=(row,),
            indices=(self._rank(row),),
            value=row,
            where=self.mask.at(row) & self._is_inside(self._rank(row)),
        ).output(0)

    def _rank(self, row: Expr) -> Expr:
        return Read(self.ranks, (row,)) - 1

    def _is_inside(self, rank: Expr) -> Expr:
        """It is, for a kept row. The test proves that, whatever another thread does to the inputs."""
        return (rank >= 0) & (rank < self.count)

    def finish(self) -> Sequence[Tensor]:
        for old, op in self.edit.stages():
            axis = self.region.axis(old)
            if axis is None:
                self.edit.rewrite(old, self._current(old.body, {}))
            elif axis.kind == "reduce":
                self.edit.rewrite(old, self._over_kept(old, axis)[1])
            else:
                own, body = self._over_kept(old, axis)
                axes = tuple(own if each is axis else Axis(each.name, each.dom) for each in old.axis)
                body = substitute_all(body, dict(zip(old.axis, axes, strict=True)))
                kind = tag.INJECTIVE if old.reduction is None else tag.COMM_REDUCE
                shape = tuple(as_extent(each.extent, old.name) for each in axes)
                self.compact[old] = op.revised(axis=axes, shape=shape, body=body, tag=kind, conditions=())
                if old in self.region.edges:
                    self.edit.rewrite(old, self._expanded(old, axis))
        return self.edit.finish(carry_conditions=True)

    def _over_kept(self, op: ComputeOp, axis: Axis) -> tuple[Axis, tuple[Expr, ...]]:
        """Return an axis of the kept rows, and the stage's formulas along it."""
        own = Axis(axis.name, Range(ZERO, self.count), axis.kind)
        position = fold.maximum(fold.minimum(Read(self.order, (own,)), axis.extent - 1), 0)
        body = self.mask.decided(op, axis, True)
        first = body[0]
        roots = first.operands if isinstance(first, Reduce) else body
        roots = substitute_all(self._current(roots, {axis: own}), {axis: position})
        if not isinstance(first, Reduce):
            return own, roots
        axes = tuple(own if each is axis else each for each in first.axes)
        return own, tuple(Reduce(first.reducer, roots[1:], axes, roots[0], k) for k in range(len(body)))

    def _expanded(self, op: ComputeOp, axis: Axis) -> tuple[Expr, ...]:
        """Return all rows of a stage, from its kept ones."""
        others = (
            self.mask.decided(op, axis, False) if op.reduction is None else op.reduction.reducer.identities
        )
        kept = (self._ranked(each, op.axis, op.axis.index(axis)) for each in self.compact[op].outputs)
        pairs = zip(kept, self._current(others, {}), strict=True)
        return tuple(fold.select(self.mask.at(axis), value, other) for value, other in pairs)

    def _ranked(self, compact: Tensor, indices: Sequence[Expr], dimension: int) -> Expr:
        rank = self._rank(indices[dimension])
        read = Read(compact, (*indices[:dimension], rank, *indices[dimension + 1 :]))
        return fold.select(self._is_inside(rank), read, fold.const(0, read.dtype))

    def _current(self, roots: Sequence[Expr], kept: dict[Expr, Axis]) -> tuple[Expr, ...]:
        """Return expressions of the old graph in the new one. ``kept`` maps an axis to its compact one."""

        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or (dimension := self.region.inside.get(node.tensor.op)) is None:
                return None
            compact, indices = self.compact[node.tensor.op].output(node.tensor.value_index), node.indices
            if (own := kept.get(indices[dimension])) is None:
                return self._ranked(compact, indices, dimension)
            return Read(compact, (*indices[:dimension], own, *indices[dimension + 1 :]))

        return self.edit.current(rewrite_all(roots, rule, lambda node: node.has & Has.READ))
