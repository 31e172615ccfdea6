"""Prove with sympy that a term is a weight times ``exp(rate * (element - peak))``."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Binary, Call, Const, Expr, Select
from tedsl.ir.walk import post_order, rewrite

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def weight_and_rate(term: Expr, element: Expr, peak: Expr) -> tuple[Expr, float] | None:
    """Return the weight, which is free of ``peak``, and the rate, which is a positive constant.

    The weight is ``term`` with 1 for its exponentials. Only the proof is sympy's: its own normal
    forms split ``exp(a - b)`` into factors that overflow.
    """
    moving = _above((term,), {peak})
    exponentials = [node for node in moving if isinstance(node, Call) and node.function in ("exp", "exp2")]
    weight = rewrite(term, done={node: fold.const(1, node.dtype) for node in exponentials})
    if not exponentials or _above((weight,), {peak}):
        return None
    if _is_plain_multiple(term, fold.call("exp", element - peak), moving):
        return weight, 1.0
    import sympy

    translated = _to_sympy((term, weight), element, peak)
    if translated is None:
        return None
    (whole, scale), x, m = translated
    ratio = sympy.simplify(whole / scale) if scale != 0 else sympy.nan
    rate = sympy.simplify(-sympy.diff(ratio, m) / ratio)
    if not (rate.is_number and rate.is_positive) or sympy.simplify(ratio * sympy.exp(rate * (m - x))) != 1:
        return None
    return weight, float(rate)


def _is_plain_multiple(term: Expr, exponential: Expr, moving: Collection[Expr]) -> bool:
    """Settle the usual case at sight, since importing sympy takes longer than compiling a loss."""
    while term is not exponential:
        match term:
            case Binary("*" | "/", rest, other) if other not in moving:
                term = rest
            case Binary("*", other, rest) if other not in moving:
                term = rest
            case Select(test, rest, Const(0)) | Select(test, Const(0), rest) if test not in moving:
                term = rest
            case _:
                return False
    return True


def _above(roots: Collection[Expr], leaves: Collection[Expr]) -> dict[Expr, None]:
    """Return the nodes that hold one of ``leaves``, operands first."""
    found: dict[Expr, None] = {}
    for node in post_order(roots):
        if node in leaves or any(operand in found for operand in node.operands):
            found[node] = None
    return found


def _to_sympy(roots: Collection[Expr], element: Expr, peak: Expr) -> tuple[list[Any], Any, Any] | None:
    import sympy

    x, m = sympy.symbols("x m", real=True)
    moving = _above(roots, {peak})
    values: dict[Expr, Any] = {element: x, peak: m}
    for node in post_order(roots, lambda node: node is not element and node is not peak):
        operands = [values[operand] for operand in node.operands]
        match node:
            case Const(number) if node.dtype in FLOATS and math.isfinite(number):
                values[node] = sympy.Rational(number)
            case Binary(symbol) if symbol in _OPERATORS and node.dtype in FLOATS:
                values[node] = _OPERATORS[symbol](*operands)
            case Call("negate"):
                values[node] = -operands[0]
            case Call("exp" | "exp2" as function) if node in moving:
                values[node] = sympy.exp(operands[0] * (1 if function == "exp" else sympy.log(2)))
            case Select(condition) if condition not in moving:
                values[node] = operands[0] * operands[1] + (1 - operands[0]) * operands[2]
            case _ if node in moving:
                return None
            case _:
                values[node] = sympy.Dummy(real=True)
    return [values[root] for root in roots], x, m
