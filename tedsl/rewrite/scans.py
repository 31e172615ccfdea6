"""Rewrites of scans: run equal ones once, and move into their steps what need not be stored whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from tedsl.autodiff.derivation import origin, sources
from tedsl.ir import fold
from tedsl.ir.expr import Axis, Cast, Checked, Const, Expr, Has, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import rewrite_all, substitute
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.scan import scan_states
from tedsl.lang.steps import axis_at, cell_dimensions, first_values, members, parts, typical_size
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor, same_shape
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.rederive import Rederiver

_LEAST_SUNK = 2**16
"""Elements. A smaller tensor stays in the cache, and is computed faster for all the steps at once."""
_AMPLIFICATION = 4


def scans(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Drop each scan whose states another has too, and compute large stages step by step."""
    for find in _duplicates, _sunk:
        outputs = substitute_each(outputs, find)
    return outputs


def save_residuals(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Derive the gradient of each ``te.scan`` again, in the form that computes less a second time."""
    order = topological_order((tensor.op for tensor in outputs), sources)
    forward = topological_order(
        (found.derivation.output.op for op in order if (found := origin(op))), sources
    )
    plain = {op for op in forward if isinstance(op, ScanOp) and not op.saves_residuals}
    return _Saver(order, plain).run(outputs) if plain else outputs


class _Saver(Rederiver):
    def __init__(self, order: Sequence[Operation], plain: Collection[Operation]) -> None:
        super().__init__(order)
        self._plain = plain

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        return copy.revised(saves_residuals=True) if op in self._plain else copy


def convert_in_steps(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where a scan's only use is to be converted to another type, let the steps do that.

    The wide total of a running sum is then never stored whole.
    """
    return substitute_each(outputs, _conversions)


def _conversions(
    order: Sequence[Operation], outputs: Sequence[Tensor]
) -> Iterator[tuple[Operation, Operation]]:
    for op in outermost_scans(order):
        readers = [each for each in order if any(tensor.op is op for tensor in each.input_tensors)]
        if len(op.state) > 1 or len(readers) != 1 or any(each.op is op for each in outputs):
            continue
        match reader := readers[0]:
            case ComputeOp(body=(Cast(dtype, Read(_, indices)),)) if (
                same_shape(reader.shape, op.shape)
                and all(a is b for a, b in zip(indices, reader.axis, strict=True))
                and not any(reader in parts(each) for each in order)
            ):
                # The init is computed again, since a state whose init has a reader is stored whole.
                (first,), (later,) = op.init, op.update
                init = [_converted(first, first.op.body[first.value_index], first.op.axis, dtype), first]  # type: ignore[attr-defined]
                update = [_converted(later, Read(later, reader.axis), reader.axis, dtype), later]
                states = [placeholder(op.shape, dtype, reader.name), *op.state]
                both = scan_states(init, update, states, op.name, op.dimension, op.tag)[0].op
                yield reader, both.revised(conditions=(*op.conditions, *reader.conditions))


def _converted(like: Tensor, value: Expr, old: Sequence[Axis], dtype: str) -> Tensor:
    axes = spatial_axes(like.shape)
    value = substitute(value, dict(zip(old, axes, strict=True)))
    return define(axes, (fold.cast(value, dtype),), like.name, location=like.op.location).output(0)


def substitute_each(
    outputs: Sequence[Tensor],
    find: Callable[[Sequence[Operation], Sequence[Tensor]], Iterator[tuple[Operation, Operation]]],
) -> Sequence[Tensor]:
    """Replace scans by what ``find`` yields for them, one at a time, and at most as many as there are."""
    for _ in range(len(outermost_scans(topological_order(each.op for each in outputs)))):
        if not (found := next(find(topological_order(each.op for each in outputs), outputs), None)):
            break
        outputs = _Substitution(outputs).of(*found)
    return outputs


class _Substitution(Edit):
    def of(self, old: Operation, new: Operation) -> Sequence[Tensor]:
        """Return the outputs with ``new`` in place of ``old``, whose checks it must make itself."""
        self.order = topological_order(
            (each.op for each in self.outputs), lambda op: () if op is old else op.input_tensors
        )
        self.order.remove(old)
        self._replaced[old] = new
        for _ in self.stages():
            pass
        return [self._tensor(tensor) for tensor in self.outputs]


def outermost_scans(order: Sequence[Operation]) -> list[ScanOp]:
    found = [op for op in order if isinstance(op, ScanOp)]
    nested = {each for op in found for each in op.cell}
    return [op for op in found if op not in nested]


def _duplicates(order: Sequence[Operation], _: Sequence[Tensor]) -> Iterator[tuple[ScanOp, Operation]]:
    """A gradient copies the scan that it needs more states of."""
    found = outermost_scans(order)
    return ((op, other) for op in found for other in found if op is not other and _is_within(op, other))


def _is_within(op: ScanOp, other: ScanOp) -> bool:
    """Whether the first states of ``other`` are those of ``op``."""
    count, cell, theirs = len(op.state), members(op.cell), members(other.cell)
    if count > len(other.state) or op.dimension != other.dimension or len(cell) != len(theirs):
        return False
    pairs = [
        *(
            (a.op, b.op)
            for a, b in zip((*op.state, *op.init), (*other.state[:count], *other.init), strict=False)
        ),
        *zip(cell, theirs, strict=True),
    ]
    ours = {b: a for a, b in pairs}
    same_results = all(
        ours[b.op].output(b.value_index) is a
        for a, b in zip((*op.init, *op.update), (*other.init[:count], *other.update), strict=False)
    )
    return same_results and all(_is_alike(a, b, ours) for a, b in pairs)


def _is_alike(a: Any, b: Any, ours: Mapping[Operation, Operation]) -> bool:
    if type(a) is not type(b) or a.dtypes != b.dtypes or not same_shape(a.shape, b.shape):
        return False
    inputs = [ours.get(each.op, each.op).output(each.value_index) for each in b.input_tensors]
    if list(map(id, inputs)) != list(map(id, a.input_tensors)):
        return False
    if not a.expressions:
        return getattr(a, "dimension", None) == getattr(b, "dimension", None)
    axes, others = ((*each.axis, *each.reduce_axis) for each in (a, b))
    if [tuple(map(id, axis.dom)) for axis in axes] != [tuple(map(id, axis.dom)) for axis in others]:
        return False

    def reconnect(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor.op in ours:
            return Read(ours[node.tensor.op].output(node.tensor.value_index), node.indices)
        if isinstance(node, Reduce):
            return Reduce(node.reducer, node.values, a.reduce_axis, node.where, node.index)
        return None

    values = rewrite_all(b.expressions, reconnect, done=dict(zip(others, axes, strict=True)))
    return list(map(id, values)) == list(map(id, a.expressions))


def _sunk(order: Sequence[Operation], outputs: Sequence[Tensor]) -> Iterator[tuple[ScanOp, Operation]]:
    readers: dict[Operation, list[Operation]] = {op: [] for op in order}
    for op in order:
        for producer in dict.fromkeys(each.op for each in op.input_tensors):
            readers[producer].append(op)
    pinned = {each.op for each in outputs} | {each.op for op in order for each in first_values(op)}
    for scan in outermost_scans(order):
        if not all(isinstance(op, ComputeOp) for op in scan.cell):
            continue
        steps = _stepwise(scan, [op for op in order if op not in pinned], readers)
        if chosen := _worth_sinking([op for op in order if op in steps]):
            yield scan, _with_stages(scan, {op: steps[op] for op in chosen})


def _stepwise(
    scan: ScanOp, order: Sequence[Operation], readers: Mapping[Operation, Sequence[Operation]]
) -> dict[Operation, tuple[int, Expr]]:
    """Return the stages that only the steps read, each step ``t`` its own slice ``t + offset``.

    Each has its dimension of the steps, and the offset.
    """
    time, *batch = (cell_dimensions(scan, each) for each in (scan.dimension, *scan.batch))
    found = {op: (time[op], fold.index(0)) for op in time}
    facts = Facts().over((scan.scan_axis,))
    for op in reversed(order):
        if op in time or not isinstance(op, ComputeOp) or not all(each in found for each in readers[op]):
            continue
        uses = [(reader, read) for reader in readers[op] for read in reader.reads if read.tensor.op is op]
        slices = {_slice(read, axis_at(reader, found[reader][0]), found[reader][1]) for reader, read in uses}
        rows = [{_slice(read, axis_at(reader, each[reader]), 0) for reader, read in uses} for each in batch]
        if any(len(each) != 1 or None in each for each in (slices, *rows)):
            continue
        place, offset = slices.pop()  # type: ignore[misc]
        step, places = scan.scan_axis + offset, [each.pop() for each in rows]
        if facts.proves((step >= 0) & (step < op.shape[place])) and not any(each[1] for each in places):  # type: ignore[index]
            found[op] = place, fold.index(offset)
            for each, (position, _) in zip(batch, places, strict=True):  # type: ignore[misc]
                each[op] = position
    return {op: each for op, each in found.items() if op not in time}


def _slice(read: Read, axis: Axis | None, offset: Expr | int) -> tuple[int, int] | None:
    """Return the one position at which ``read`` uses ``axis``, and what it adds to that, with ``offset``."""
    places = [k for k, index in enumerate(read.indices) if axis in index.free]
    if len(places) != 1:
        return None
    index = read.indices[places[0]]
    shift = simplify((index.index if isinstance(index, Checked) else index) - axis + offset)
    return (places[0], shift.value) if isinstance(shift, Const) else None


def _worth_sinking(candidates: Sequence[Operation]) -> list[Operation]:
    """Return the stages that are much larger than what they are made of, and those that follow from them."""
    largest: dict[Operation, int] = {}
    chosen: dict[Operation, None] = {}
    for op in candidates:
        sizes = (largest.get(each.op, typical_size(each.shape)) for each in op.input_tensors)
        largest[op] = max(sizes, default=typical_size(op.shape))
        is_large = typical_size(op.shape) > max(_AMPLIFICATION * largest[op], _LEAST_SUNK)
        if is_large or any(each.op in chosen for each in op.input_tensors):
            chosen[op] = None
    return list(chosen)


def _with_stages(scan: ScanOp, stages: Mapping[Operation, tuple[int, Expr]]) -> Operation:
    """Return ``scan`` with ``stages`` in its cell, shifted so that step ``t`` computes slice ``t``."""
    time, end = cell_dimensions(scan, scan.dimension), scan.shape[scan.dimension]
    copies: dict[Operation, Any] = {}

    def moved(op: Any, own: Sequence[Axis], step: Axis, point: dict[Expr, Expr]) -> Operation:
        def reconnect(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or node.tensor.op not in copies:
                return None
            producer, indices = node.tensor.op, list(node.indices)
            if producer in stages:
                indices[stages[producer][0]] = step
            return Read(copies[producer].output(node.tensor.value_index), tuple(indices))

        body = rewrite_all(op.body, reconnect, lambda node: node.has & (Has.READ | Has.AXIS), point)
        shape = tuple(end if axis is step else extent for axis, extent in zip(own, op.shape, strict=True))
        conditions = tuple(each._replace(read=None) if op in stages else each for each in op.conditions)
        return op.revised(shape=shape, axis=tuple(own), body=body, conditions=conditions)

    for op, (place, offset) in stages.items():
        own = list(op.axis)  # type: ignore[attr-defined]
        (step,) = spatial_axes((end,), (own[place].name,))
        point: dict[Expr, Expr] = {own[place]: simplify(step + offset)}
        own[place] = step
        copies[op] = moved(op, own, step, point)
    for op in scan.cell:
        copies[op] = moved(op, op.axis, op.axis[time[op]], {})
    updates = [copies[each.op].output(each.value_index) for each in scan.update]
    return scan.revised(update=tuple(updates), cell=tuple(copies.values()))
