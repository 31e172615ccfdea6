"""Take a product apart, so that its factors can be grouped by the axes that they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir import fold
from tedsl.ir.expr import Binary, Call, Const, Expr

_MOST_FACTORS = 16


@dataclass(frozen=True, eq=False)
class Factor:
    value: Expr
    divides: bool = False


def factors_of(value: Expr) -> list[Factor]:
    """Split ``((a * b) / c) * d`` along its left side only: brackets on the right are kept."""
    found = []
    for _ in range(_MOST_FACTORS):
        match value:
            case Binary("*" | "/" as operator, value, right):
                found.append(Factor(right, operator == "/"))
            case Call("negate", (value,)):
                found.append(Factor(fold.const(-1, value.dtype)))
            case _:
                break
    return [Factor(value), *reversed(found)]


def multiply(factors: Sequence[Factor], dtype: str) -> Expr:
    result: Expr = fold.const(1, dtype)
    minus_one = fold.const(-1, dtype)
    # Constants come first, where they fold; divisors last, where they need no reciprocal.
    for factor in sorted(factors, key=lambda each: (each.divides, not isinstance(each.value, Const))):
        if factor.divides:
            result = result / factor.value
        else:
            result = -factor.value if result is minus_one else result * factor.value
    return result
