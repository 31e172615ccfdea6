"""The rewrite "negative_exponents": say in its form that an exponent is never positive.

Without AVX-512, a quarter of the instructions of ``exp`` serve to reach both overflow and underflow.
``exp(-abs(y))`` does without them, and equals ``exp(y)`` if ``y`` is an element less its row's maximum.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, Axis, Binary, Call, Const, Expr, Has, Read
from tedsl.ir.walk import rewrite_all, substitute
from tedsl.lang.tensor import Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.keys import same_range
from tedsl.rewrite.maxima import reduction_by, unfolded


def negative_exponents(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn ``exp(x[k] - max(x))`` into ``exp(-abs(x[k] - max(x)))``, and likewise for positive multiples."""
    edit = Edit(outputs)
    for old, op in edit.stages():
        edit.rewrite(old, _marked(op.body, (*op.axis, *op.reduce_axis)))
    return edit.finish()


def _marked(body: Sequence[Expr], axes: Sequence[Axis]) -> Sequence[Expr]:
    def rule(node: Expr) -> Expr | None:
        match node:
            case Call("exp", (exponent,)) if _is_never_positive(exponent, axes):
                return fold.call("exp", -abs(exponent))
        return None

    return rewrite_all(body, rule, lambda node: node.has & Has.CALL)


def _is_never_positive(value: Expr, axes: Sequence[Axis]) -> bool:
    while True:
        match unfolded(value):
            case Binary("*" | "/", scaled, Const(scale)) | Binary("*", Const(scale), scaled) if scale > 0:
                value = scaled
            case Binary("-", element, shift) if isinstance(peak := unfolded(shift), Read):
                return _is_among(unfolded(element), peak, axes)
            case _:
                return False


def _is_among(element: Expr, peak: Read, axes: Sequence[Axis]) -> bool:
    """Whether ``peak`` is a maximum, and ``element`` one of its values at every point of ``axes``."""
    reduction = reduction_by("max", peak.tensor.op)
    if reduction is None or reduction.where is not TRUE:
        return False
    moving = [axis for axis in reduction.axes if axis.extent is not ONE]
    if len(moving) != 1:
        return False
    point: dict[Expr, Expr] = {axis: axis.dom.min for axis in reduction.axes}
    point.update(zip(peak.tensor.op.axis, peak.indices, strict=True))
    return any(
        unfolded(substitute(reduction.values[0], {**point, moving[0]: axis})) is element
        for axis in axes
        if same_range(axis.dom, moving[0].dom)
    )
