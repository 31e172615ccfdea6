"""The graph that remains after inlining: what each stored stage reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tedsl.analysis.access import axes_along, nonunit
from tedsl.ir.dtypes import HALVES
from tedsl.ir.expr import ONE, Axis, Binary, Cast, Expr, Read
from tedsl.ir.walk import reads
from tedsl.lang.tensor import ComputeOp, LoopOp, Tensor, same_shape
from tedsl.schedules.fusion.costs import arithmetic_cost, estimate, volume
from tedsl.schedules.inlining import expanded
from tedsl.schedules.legality import is_movable
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage

_MOST_FACTORS = 6

_LEAST_TRANSPOSED_SIDE = 16


@dataclass(eq=False)
class Node:
    """A stored stage, or an input, which has no axes."""

    stage: Stage
    number: int
    spatial: tuple[Axis, ...] = ()
    reduced: tuple[Axis, ...] = ()
    cost: int = 0
    """Instructions for each iteration, loads and stores included."""
    reads: dict[Node, list[Read]] = field(default_factory=dict)
    """By producer. A scan or a scatter also has producers that it takes whole, without a read."""
    readers: list[Node] = field(default_factory=list)
    original: Node | None = None
    """Itself, or what ``rematerialize`` made it from."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.spatial + self.reduced

    @property
    def is_input(self) -> bool:
        return not isinstance(self.stage.op, LoopOp)

    @property
    def is_output(self) -> bool:
        return self.stage._schedule._is_output(self.stage)

    @property
    def work(self) -> int:
        return volume(self.axes) * self.cost

    @property
    def key(self) -> str:
        """What its knobs are filed under. Copies of a stage share them, and so give equal values."""
        return f"stage{(self.original or self).number}"

    def dimensions(self, axes: Sequence[Axis]) -> tuple[int, ...]:
        """Return the dimensions of its tensor that some of its spatial axes index."""
        places = {axis: dimension for dimension, axis in enumerate(self.spatial)}
        return tuple(places[axis] for axis in axes)

    def axes_along(self, producer: Node, theirs: Sequence[Axis]) -> tuple[Axis, ...] | None:
        """Return its axes that run in step with some of a producer's, in every read of that."""
        return axes_along(self.reads[producer], producer.dimensions(theirs))

    def keeps_step(self, own: Sequence[Axis], producer: Node, theirs: Sequence[Axis]) -> bool:
        found = None if crosses(theirs) else self.axes_along(producer, theirs)
        return found is not None and all(a is b for a, b in zip(found, own, strict=True))

    def all_reads(self) -> list[Read]:
        return [read for each in self.reads.values() for read in each]

    def accesses(self) -> list[Read]:
        """Return the reads and, written as a read, the store, unless its axes have been merged."""
        is_direct = len(self.spatial) == len(self.stage.op.axis)
        return self.all_reads() + ([Read(self.stage.output(), self.spatial)] if is_direct else [])


def crosses(axes: Sequence[Axis]) -> bool:
    """Whether a stage reduces along one of these axes, and so is complete only when their loops end."""
    return any(axis.kind == "reduce" for axis in axes)


def flow_graph(schedule: Schedule) -> list[Node]:
    """Return the inputs and the stored stages, producers first."""
    nodes: dict[Stage, Node] = {}
    for stage in schedule.stages:
        if stage._inlined:
            continue
        node = nodes[stage] = Node(stage, len(nodes))
        if isinstance(op := stage.op, LoopOp):
            values = expanded(stage)
            found = reads(values)
            node.spatial, node.reduced = op.axis, op.reduce_axis
            node.cost = arithmetic_cost(values) + len(found) + 1
            for tensor in () if isinstance(op, ComputeOp) else op.input_tensors:
                if schedule[tensor] in nodes:
                    node.reads[nodes[schedule[tensor]]] = []
            for read in found:
                node.reads.setdefault(nodes[schedule[read.tensor]], []).append(read)
            for producer in node.reads:
                producer.readers.append(node)
    for stage, node in nodes.items():
        node.original = nodes.get(stage._copy_of or stage)
    return list(nodes.values())


def can_hold(output: Node, node: Node, donated: Sequence[Tensor]) -> bool:
    """Whether ``output`` reads ``node`` element by element, and could keep it in its memory until then."""
    if not output.is_output or output.reduced or node.is_output or not is_movable(node.stage):
        return False
    kept, result = node.stage.output(), output.stage.output()
    if kept.dtype != result.dtype or kept.dtype in HALVES or not same_shape(kept.shape, result.shape):
        return False
    return not any(same_shape(result.shape, each.shape) for each in donated) and all(
        index is axis or axis.extent is ONE
        for read in output.reads[node]
        for index, axis in zip(read.indices, output.spatial, strict=True)
    )


def contraction_operands(stage: Stage) -> tuple[Read, Read] | None:
    """For a sum of products in which each factor is reused along an axis that it lacks, return the two.

    The second is the one that varies along the result's last axis, if only one does. There may be
    more factors, such as a weight for each term, if each lacks all the spatial or all the summed axes.
    """
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if reduction is None or reduction.reducer.operator != "+" or not nonunit(reduction.axes):
        return None
    spatial = nonunit(stage.op.axis)
    factors: list[Expr] = []
    pending = [reduction.values[0]]
    while pending and len(factors) + len(pending) <= _MOST_FACTORS:
        match _uncast(pending.pop()):
            case Binary("*", left, right):
                pending += right, left
            case factor:
                factors.append(factor)
    both = [each for each in factors if each.free & set(spatial) and each.free & set(reduction.axes)]
    if pending or len(both) != 2:
        return None
    a, b = both
    if not isinstance(a, Read) or not isinstance(b, Read):
        return None
    if not (a.free - b.free) & set(spatial) or not (b.free - a.free) & set(spatial):
        return None
    return (b, a) if spatial[-1] in a.free - b.free else (a, b)


def transposed_read(node: Node) -> Read | None:
    """Return a read whose contiguous axis is another than the result's, if both are long."""
    if not isinstance(node.stage.op, ComputeOp) or node.reduced or not (axes := nonunit(node.spatial)):
        return None
    for read in node.all_reads():
        along = read.indices[-1] if read.indices else None
        if not isinstance(along, Axis) or along is axes[-1] or axes[-1] not in read.free:
            continue
        if min(estimate(along.extent), estimate(axes[-1].extent)) >= _LEAST_TRANSPOSED_SIDE:
            return read
    return None


def _uncast(value: Expr) -> Expr:
    while isinstance(value, Cast):
        value = value.value
    return value
