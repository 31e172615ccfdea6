"""The rewrite "defer_scale": apply last a scalar that only scales the results.

The gradient of ``sqrt(mean(loss))`` is that of the mean, times a number that is known only once every row
has been seen. If the rows waited for it, a large product would have to be stored or computed twice.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tedsl.analysis.access import nonunit, reuses_operands
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ZERO, Binary, Call, Cast, Const, Expr, Read, Reduce, Select
from tedsl.ir.walk import post_order
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.edit import Edit

_MOST_TRIED = 16


def defer_scale(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    late: set[Operation] = set()
    scalars = []
    for op in edit.order:
        if any(each.op in late for each in op.input_tensors) or _is_product(op):
            late.add(op)
            if isinstance(op, ComputeOp) and not nonunit(op.axis) and op not in edit.fixed:
                scalars += [op] if op.num_outputs == 1 and op.dtypes[0] in FLOATS else []
    for scalar in scalars[:_MOST_TRIED]:
        scaled = _proportional(scalar, edit.order)
        if scaled and any(map(_is_product, scaled)) and not scaled & edit.fixed:
            return _deferred(scalar, scaled, outputs)
    return outputs


def _is_product(op: Operation) -> bool:
    return isinstance(op, ComputeOp) and reuses_operands(op)


def _proportional(scalar: ComputeOp, order: Sequence[Operation]) -> set[Operation] | None:
    """Return the stages that depend on ``scalar``, if each is proportional to it."""
    scaled: set[Operation] = {scalar}
    for op in order:
        if any(each.op in scaled for each in op.input_tensors):
            if not isinstance(op, ComputeOp) or not all(_is_linear(value, scaled) for value in op.body):
                return None
            scaled.add(op)
    return scaled


def _is_linear(value: Expr, scaled: Collection[Operation]) -> bool:
    linear: set[Expr] = set()
    for node in post_order((value,)):
        carried = [operand in linear for operand in node.operands]
        if not any(carried):
            linear.update([node] if isinstance(node, Read) and node.tensor.op in scaled else [])
            continue
        passes = [
            is_linear or (isinstance(operand, Const) and operand.value == 0)
            for is_linear, operand in zip(carried, node.operands, strict=True)
        ]
        match node:
            case Binary("+" | "-") | Call("negate") | Cast() if node.dtype in FLOATS and all(passes):
                pass
            case Binary("*") if not all(carried):
                pass
            case Binary("/") if not carried[1]:
                pass
            case Select() if not carried[0] and all(passes[1:]):
                pass
            case Reduce(reducer) if reducer.operator == "+" and not carried[0]:
                pass
            case _:
                return False
        linear.add(node)
    return value in linear


def _deferred(
    scalar: ComputeOp, scaled: Collection[Operation], outputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    edit = Edit(outputs)
    for old, _ in edit.stages():
        if old is scalar:
            edit.inline(old, [fold.const(1, scalar.dtypes[0])])
    unscaled = edit.finish(carry_conditions=True)
    kept = set(topological_order(each.op for each in unscaled))
    if unscaled is outputs or scalar in kept or any(each.op is scalar for each in outputs):
        return outputs
    factor = Read(scalar.output(0), (ZERO,) * len(scalar.axis))
    products = {
        new: _times(new, factor) for old, new in zip(outputs, unscaled, strict=True) if old.op in scaled
    }
    return [products.get(each, each) for each in unscaled]


def _times(tensor: Tensor, factor: Expr) -> Tensor:
    axes = spatial_axes(tensor.shape)
    value = Read(tensor, axes)
    # A gradient that a mask made exactly 0 stays so, even if the scalar is infinite.
    product = fold.select(value == 0, value, fold.cast(value * factor, tensor.dtype))
    return ComputeOp(
        name=tensor.name,
        shape=tensor.shape,
        dtypes=(tensor.dtype,),
        tag=tag.BROADCAST,
        location=tensor.op.location,
        axis=axes,
        body=(product,),
    ).output(0)
