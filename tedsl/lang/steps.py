"""The operations of a scan's step, and which of their axes count the steps or the batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Axis, Const
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ComputeOp, Extent, ExternOp, Operation, ScanOp, ScatterOp, SortOp, Tensor

_TYPICAL_EXTENT = 1024


def first_values(op: Operation) -> Sequence[Tensor]:
    """Return what a scan or a scatter starts from, in the memory of its results, or a sort's keys.

    For an extern, return the copies that it was given in place of computed tensors.
    """
    if isinstance(op, ExternOp):
        return [each for each in op.operands if isinstance(each.op, ComputeOp)]
    if isinstance(op, SortOp):
        return (op.keys,)
    return op.init if isinstance(op, ScanOp) else (op.base,) if isinstance(op, ScatterOp) else ()


def parts(op: Operation) -> list[Operation]:
    """Return the operations that exist only as part of ``op``, at any depth, producers first."""
    later = (*(each.op for each in op.state), *members(op.cell)) if isinstance(op, ScanOp) else ()
    return list(dict.fromkeys((*(each.op for each in first_values(op)), *later)))


def members(cell: Sequence[Operation]) -> list[Operation]:
    """Return the operations of a cell with their parts, producers first."""
    found: dict[Operation, None] = {}
    for op in cell:
        found.update(dict.fromkeys((*parts(op), op)))
    return list(found)


def axis_at(op: Operation, dimension: int) -> Axis | None:
    """Return the loop of ``op`` that runs along a dimension of its results, if its iterations are apart."""
    match op:
        case ComputeOp():
            return op.axis[dimension]
        case ScanOp() if dimension in op.batch:
            return op.axis[1 + op.batch.index(dimension)]
        case ScatterOp():
            whole = fold.index(op.shape[dimension])
            own = (axis for axis in op.axis if axis is op.indices[dimension])
            return next((axis for axis in own if axis.dom.min is ZERO and axis.extent is whole), None)
    return None


def carried_dimensions(
    operations: Sequence[Operation],
    updates: Sequence[Tensor],
    dimension: int,
    aligned: Mapping[Operation, Operation] | None = None,
) -> dict[Operation, int] | None:
    """Follow a dimension of ``updates`` back through ``operations``, which must pass it along unchanged.

    Return its position in each, or None. ``aligned`` gives more producers, of their reader's own shape.
    """
    found = {update.op: dimension for update in updates}
    inside = set(operations)
    for op in reversed(operations):
        if op not in found or (op.input_tensors and axis_at(op, found[op]) is None):
            return None
        also = [(aligned[op], [found[op]])] if aligned and op in aligned else []
        for producer, places in (*_producers(op, found[op]), *also):
            if producer in inside and (
                len(places) != 1 or found.setdefault(producer, places[0]) != places[0]
            ):
                return None
    return found


def _producers(op: Operation, dimension: int) -> Iterator[tuple[Operation, list[int]]]:
    """Yield each producer, with the positions at which ``op`` indexes it by its own ``dimension``."""
    axis = axis_at(op, dimension)
    for read in op.reads:
        yield read.tensor.op, [k for k, index in enumerate(read.indices) if index is axis]
    if isinstance(op, ScanOp):
        yield from ((each.op, [dimension]) for each in (*op.init, *op.update, *op.state))
    elif isinstance(op, ScatterOp):
        yield op.base.op, [dimension]


def cell_dimensions(op: ScanOp, dimension: int) -> dict[Operation, int]:
    """Return where each of the cell's ``members`` has the scan's own dimension, or one of its batch."""
    found = carried_dimensions(members(op.cell), op.update, dimension)
    assert found is not None
    return found


def step_axes(op: ScanOp) -> dict[Operation, Axis]:
    """Return, for each of the cell's ``members`` that has loops, the one that counts the steps."""
    axes = {each: axis_at(each, dimension) for each, dimension in cell_dimensions(op, op.dimension).items()}
    return {each: axis for each, axis in axes.items() if axis is not None}


def typical_size(shape: Sequence[Extent]) -> int:
    """Return the number of elements, with a guess for each symbolic size. It serves costs, and no proof."""
    count = fold.index(fold.product(shape))
    count = substitute(count, {size: fold.index(size.hint or _TYPICAL_EXTENT) for size in count.free})
    return count.value if isinstance(count, Const) else _TYPICAL_EXTENT
