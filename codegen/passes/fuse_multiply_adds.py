"""Decide which products fuse with the addition that follows."""

from __future__ import annotations

from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Binary, Call, Expr
from tedsl.ir.stmt import Function, map_expressions
from tedsl.ir.walk import rewrite_all
from tedsl.target import Target


def fuse_multiply_adds(function: Function, target: Target) -> Function:
    """Turn ``a * b + c`` into ``fma``, if the target has it. Nothing else is fused.

    The choice depends on the expression alone, so a formula that is inlined into two loops rounds alike
    in both. Differences stay, so that ``x - max(x)`` is exactly 0 at the maximum when ``x`` is a product.
    """
    if target.kind == "llvm" and target.features.isdisjoint(("fma", "neon")):
        return function
    done: dict[Expr, Expr] = {}
    return function.with_body(
        map_expressions(function.body, lambda roots: rewrite_all(roots, _fuse, None, done))
    )


def _fuse(node: Expr) -> Expr | None:
    if node.dtype in FLOATS:
        match node:
            case Binary("+", Binary("*", a, b), c) | Binary("+", c, Binary("*", a, b)):
                return Call("fma", (a, b, c))
    return None
