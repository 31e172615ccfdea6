"""Use the special function unit directly, where the results have too few bits to show it."""

from __future__ import annotations

from tedsl.ir.dtypes import FLOATS, HALVES, working_dtype
from tedsl.ir.expr import Call, Expr, Has
from tedsl.ir.stmt import Function, map_expressions
from tedsl.ir.walk import rewrite_all
from tedsl.target import Target

_APPROXIMATED = ("exp",)


def approximate_functions(function: Function, target: Target) -> Function:
    """Call the prelude's ``fast_`` functions, if the floating results, but for scalars, are of a half type.

    One choice serves the whole program, so that a formula gives the same bits in every launch.
    """
    floats = [each for each in function.outputs if each.dtype in FLOATS]
    arrays = [each for each in floats if each.shape] or floats
    if not arrays or any(each.dtype not in HALVES for each in arrays):
        return function
    if any(each.dtype == "float64" for each in floats):
        return function
    done: dict[Expr, Expr] = {}
    return function.with_body(
        map_expressions(
            function.body, lambda roots: rewrite_all(roots, _fast, lambda node: node.has & Has.CALL, done)
        )
    )


def _fast(node: Expr) -> Expr | None:
    if isinstance(node, Call) and node.function in _APPROXIMATED and working_dtype(node.dtype) == "float32":
        return Call(f"fast_{node.function}", node.operands)
    return None
