"""Classes of axes: those of different stages that run in step, because a read joins them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tedsl.analysis.access import nominal_size, nonunit, whole_axis
from tedsl.ir.expr import ZERO, Axis, Expr, Read
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit

Member = tuple[ComputeOp, Axis]


class Seam(NamedTuple):
    """An index of a computed tensor that is not just an axis of the reader."""

    reader: ComputeOp
    producer: ComputeOp
    read: Read
    dimension: int

    @property
    def place(self) -> Expr:
        return self.read.indices[self.dimension]

    @property
    def axis(self) -> Axis:
        """The producer's."""
        return self.producer.axis[self.dimension]


class AxisClass:
    def __init__(self, members: list[Member]) -> None:
        self.members = members

    @property
    def largest_tensor(self) -> int:
        return max(nominal_size(op.shape) for op, _ in self.members)

    @property
    def is_outer(self) -> bool:
        """Whether it counts rows: the stage with the most work has other loops inside this axis."""
        op, axis = max(self.members, key=lambda member: iterations(member[0]))
        return nonunit((*op.axis, *op.reduce_axis))[-1] is not axis


def iterations(op: ComputeOp) -> int:
    return nominal_size(axis.extent for axis in (*op.axis, *op.reduce_axis))


class AxisClasses:
    def __init__(self, outputs: Sequence[Tensor]) -> None:
        edit = Edit(outputs)
        self.stages = [op for op in edit.order if isinstance(op, ComputeOp) and op not in edit.fixed]
        self.outputs = {tensor.op for tensor in outputs}
        self.seams: list[Seam] = []
        # Keyed by identity, since `==` on axes builds a comparison.
        self._of = {
            (op, id(axis)): AxisClass([(op, axis)])
            for op in self.stages
            for axis in nonunit((*op.axis, *op.reduce_axis))
            if axis.dom.min is ZERO
        }
        for op in self.stages:
            for read in op.reads:
                self._follow(op, read)

    def _follow(self, reader: ComputeOp, read: Read) -> None:
        producer = read.tensor.op
        for dimension, own in enumerate(producer.axis if isinstance(producer, ComputeOp) else ()):
            if (theirs := self.of(producer, own)) is None:
                continue
            axis = whole_axis(read, dimension)
            if axis is None or (ours := self.of(reader, axis)) is None:
                self.seams.append(Seam(reader, producer, read, dimension))
            elif ours is not theirs:
                small, large = sorted((ours, theirs), key=lambda each: len(each.members))
                large.members += small.members
                self._of.update(((op, id(each)), large) for op, each in small.members)

    def of(self, op: ComputeOp, axis: Axis) -> AxisClass | None:
        return self._of.get((op, id(axis)))

    def changeable(self, group: AxisClass) -> Iterator[Member]:
        """Leave out the axes that give an output its shape."""
        return ((op, axis) for op, axis in group.members if op not in self.outputs or axis.kind == "reduce")
