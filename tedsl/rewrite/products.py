"""Values written as sums of products, whose factors that can overflow or underflow are kept apart.

Those factors, the bases, are calls of ``exp`` and reads of sums of them. They cancel exactly here,
where the numbers that they stand for would give ``inf / inf`` or ``0 / 0``.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tedsl.autodiff.terms import Term, all_in_turn, pins
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Call, Checked, Const, Expr, Has, Select
from tedsl.ir.walk import post_order, substitute, substitute_all

_MOST_PRODUCTS = 12
_MOST_BASES = 6

Powers: TypeAlias = Mapping[Expr, int]


@dataclass(frozen=True, eq=False)
class Product:
    """``coefficient`` times each base to its power, where the guards of the coefficient hold.

    A product that ``vanishes`` is a multiple of a literal 0. It is kept, since 0 / 0 must stay NaN.
    """

    coefficient: Term
    powers: Powers = field(default_factory=dict)
    vanishes: bool = False

    def with_coefficient(self, value: Expr) -> Product:
        return Product(self.coefficient.with_value(value), self.powers, self.vanishes)

    def after(self, guard: Expr) -> Product:
        term = Term(self.coefficient.value).under(guard, *self.coefficient.guards)
        return Product(term, self.powers, self.vanishes)

    def at(self, point: dict[Expr, Expr]) -> Product:
        bases = substitute_all(list(self.powers), point)
        powers = _multiplied(zip(bases, self.powers.values(), strict=True))
        return Product(self.coefficient.substituted(point), powers, self.vanishes)


Sum: TypeAlias = Sequence[Product]


def plain(value: Expr) -> Sum:
    return [Product(Term(value), vanishes=isinstance(value, Const) and value.value == 0)]


def tidy(products: Iterable[Product]) -> Sum | None:
    """Drop the products whose guards contradict each other. Give up on a sum that has grown too long."""
    kept = [product for product in products if not product.coefficient.is_absent]
    too_long = len(kept) > _MOST_PRODUCTS or any(len(product.powers) > _MOST_BASES for product in kept)
    return None if too_long or not kept else kept


def _multiplied(factors: Iterable[tuple[Expr, int]]) -> Powers:
    powers: dict[Expr, int] = {}
    for base, power in factors:
        powers[base] = powers.get(base, 0) + power
    return {base: power for base, power in powers.items() if power}


def _combine(a: Product, operator: str, b: Product) -> Product:
    sign = 1 if operator == "*" else -1
    value = fold.binary(operator, a.coefficient.value, b.coefficient.value)
    coefficient = a.coefficient.under(*b.coefficient.guards)
    factors = [*a.powers.items(), *((base, sign * power) for base, power in b.powers.items())]
    powers = _multiplied(factors)
    if fixed := {axis: pin.operands[1] for axis, pin in pins(coefficient.guards).items()}:
        # Under `j == t`, the element at `j` cancels the one at `t`.
        pinned = _multiplied((substitute(base, fixed), power) for base, power in factors)
        powers = pinned if len(pinned) < len(powers) else powers
    # A base that cancels leaves behind its NaN, and the checks of its indices unless a guard makes them.
    cancelled = [base for base in a.powers if base not in powers]
    for base in cancelled:
        if isinstance(base, Call):
            (exponent,) = base.operands
            value = fold.select(exponent == exponent, value, exponent)
    guarded = _certain_checks(coefficient.guards)
    for check in _certain_checks(cancelled):
        if check not in guarded:
            value = fold.select(check == check, value, fold.const(0, value.dtype))
    return Product(coefficient.with_value(value), powers, a.vanishes or b.vanishes)


def _certain_checks(roots: Iterable[Expr]) -> dict[Expr, None]:
    nodes = post_order(roots, lambda node: node.has & Has.CHECKED and not isinstance(node, Select))
    return {node: None for node in nodes if isinstance(node, Checked)}


def multiply(left: Sum, right: Sum) -> Sum | None:
    return tidy(_combine(a, "*", b) for a in left for b in right)


def only_product(value: Sum) -> Product | None:
    """Return the one product that does not vanish."""
    found = [product for product in value if not product.vanishes]
    return found[0] if len(found) == 1 else None


def divide(left: Sum, right: Sum) -> Sum | None:
    divisor = only_product(right)
    if divisor is None:
        return None
    divisors = [divisor]
    if (present := all_in_turn(divisor.coefficient.guards)) is not TRUE:
        divisors.append(Product(Term(fold.const(0, divisor.coefficient.value.dtype), (~present,))))
    return tidy(_combine(a, "/", b) for a in left for b in divisors)
