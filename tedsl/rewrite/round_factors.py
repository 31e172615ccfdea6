"""The rewrite "round_factors": give a half-precision product the 16-bit operands that a matrix unit takes."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES, working_dtype
from tedsl.ir.expr import Call, Cast, Const, Expr, Has, Read, Select
from tedsl.ir.walk import substitute
from tedsl.lang import tag
from tedsl.lang.compute import spatial_axes
from tedsl.lang.precision import is_exact
from tedsl.lang.tensor import ComputeOp, PlaceholderOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.plain_products import Stages, made_plain, product_of

_DEEPEST = 16


def round_factors(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Round each computed bfloat16 factor, and make the product plain.

    A computed float16 factor stays as it is, since rounding it could overflow, or flush a gradient to 0.
    """
    edit, stages = Edit(outputs), Stages()
    inputs = (op.output(0) for op in edit.order if isinstance(op, PlaceholderOp))
    rounding = _Rounding({each for each in inputs if each.dtype in HALVES})
    for old, op in edit.stages():
        pairs = zip(op.outputs, op.body, strict=True)
        rounding.exact.update(t for t, x in pairs if t.dtype in HALVES and is_exact(x, rounding.exact))
        product = product_of(op)
        if product is None or product.left.dtype not in HALVES:
            continue
        if product.left.dtype == "bfloat16":
            body = made_plain(product, stages, rounding.read, exactly=False)
        elif not product.weights and {product.left.tensor, product.right.tensor} <= rounding.exact:
            body = made_plain(product, stages, lambda read: read, exactly=True)
        else:
            continue
        if body is not None:
            edit.rewrite(old, (body,))
    return edit.finish()


class _Rounding:
    """Products that share a factor share its rounded copy."""

    def __init__(self, exact: set[Tensor]) -> None:
        self.exact = exact
        self._copies: dict[Tensor, Tensor] = {}

    def read(self, read: Read, depth: int = _DEEPEST) -> Read:
        tensor = read.tensor
        if tensor in self.exact and tensor.dtype == "bfloat16":
            return read
        if tensor not in self._copies:
            axes = tuple(spatial_axes(tensor.shape))
            op, value = tensor.op, _rounded(Read(tensor, axes))
            if isinstance(op, ComputeOp) and op.reduction is None:
                # Rounded where it is computed, a value takes half the memory in every stage that moves it.
                body = substitute(op.body[tensor.value_index], dict(zip(op.axis, axes, strict=True)))
                if depth and _only_moves(body):
                    value = self._at_source(body, depth - 1)
                elif body.has & Has.CHECKED:
                    value = _rounded(
                        body
                    )  # A stage with a check may not be inlined, and would be stored too.
            self._copies[tensor] = ComputeOp(
                name=f"{tensor.name}.factor",
                shape=tensor.shape,
                dtypes=("bfloat16",),
                tag=tag.INJECTIVE,
                location=op.location,
                axis=axes,
                body=(value,),
            ).output(0)
        return Read(self._copies[tensor], read.indices)

    def _at_source(self, value: Expr, depth: int) -> Expr:
        match value:
            case Read():
                return self.read(value, depth)
            case Cast(_, inner):
                return self._at_source(inner, depth)
            case Select(condition, then, otherwise):
                return Select(condition, self._at_source(then, depth), self._at_source(otherwise, depth))
        return fold.const(0, "bfloat16")


def _rounded(value: Expr) -> Expr:
    return Call("round_to_storage", (fold.cast(value, "bfloat16"),))


def _only_moves(value: Expr) -> bool:
    """Whether each element is 0, or one of another tensor."""
    match value:
        case Cast(_, inner):
            return working_dtype(inner.dtype) == "float32" and _only_moves(inner)
        case Select(_, then, otherwise):
            return _only_moves(then) and _only_moves(otherwise)
    return isinstance(value, Read) or (isinstance(value, Const) and value.value == 0)
