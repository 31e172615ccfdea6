"""The rewrite "mixed_signs": give a product of bytes one signed and one unsigned factor, as VNNI wants."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import nominal_size
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, BOOL, FLOATS
from tedsl.ir.expr import TRUE, ZERO, Axis, Binary, Cast, Expr, Has, Read, Reduce
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.plain_products import Stages

_SHIFTS = {"int8": ("uint8", 128), "uint8": ("int8", -128)}
_LEAST_SIDE = 32


def mixed_signs(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Write ``sum(a * b)`` as ``sum((a + 128) * b) - 128 * sum(b)``. Integers wrap, so no value changes."""
    edit, stages = Edit(outputs), Stages()
    for old, op in edit.stages():
        if not (factors := _alike_bytes(op)):
            continue
        reduction, (shifted, kept) = op.reduction, sorted(factors, key=lambda x: nominal_size(x.tensor.shape))
        assert reduction is not None
        (other, shift), wide = _SHIFTS[shifted.dtype], reduction.dtype
        moved = stages.read(fold.cast(fold.cast(shifted, "int32") + shift, other), shifted, "shifted")
        terms = {axis: Axis(axis.name, axis.dom, "reduce") for axis in reduction.axes}
        alone = Reduce(
            reduction.reducer, (substitute(fold.cast(kept, wide), terms),), (*terms.values(),), TRUE, 0
        )
        total = Reduce(
            reduction.reducer, (fold.cast(moved, wide) * fold.cast(kept, wide),), reduction.axes, TRUE, 0
        )
        excess = fold.cast(fold.cast(stages.read(alone, kept, "total"), "int32") * shift, wide)
        edit.rewrite(old, (stages.read(total, Read(op.output(0), op.axis), "sum") - excess,))
    return edit.finish()


def _alike_bytes(op: ComputeOp) -> tuple[Read, Read] | None:
    """Return the factors of a large, plain sum of products of two tensors of one 8-bit type."""
    match op.reduction:
        case Reduce(reducer, (Binary("*", left, right) as term,), summed, where) if reducer.operator == "+":
            a, b = _before_widening(left), _before_widening(right)
        case _:
            return None
    if not isinstance(a, Read) or not isinstance(b, Read) or a.dtype != b.dtype or a.dtype not in _SHIFTS:
        return None
    if where is not TRUE or term.dtype in (*FLOATS, BOOL) or BITS[term.dtype] > 32 or term.has & Has.CHECKED:
        return None
    if any(axis.dom.min is not ZERO or axis.extent.has & Has.AXIS for axis in summed):
        return None
    if not all(isinstance(index, Axis) or not index.free for index in (*a.indices, *b.indices)):
        return None
    sides = a.free - b.free, b.free - a.free, a.free.intersection(b.free, summed)
    sizes = (nominal_size([axis.extent for axis in side if isinstance(axis, Axis)]) for side in sides)
    return (a, b) if min(sizes) >= _LEAST_SIDE else None


def _before_widening(value: Expr) -> Expr:
    """Look through one conversion, and the stages that only move its result."""
    while isinstance(value, Read) and value.dtype not in _SHIFTS:
        op = value.tensor.op
        if not isinstance(op, ComputeOp) or op.body[value.tensor.value_index].has & Has.CHECKED:
            break
        value = substitute(op.body[value.tensor.value_index], dict(zip(op.axis, value.indices, strict=True)))
    return value.value if isinstance(value, Cast) else value
