"""Simplify the indices and index conditions in an expression. Arithmetic on data is left alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import COMPARISONS, ZERO, Binary, Call, Const, Expr, Has, Var
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import Polynomial, to_expr, to_polynomial
from tedsl.ir.walk import rewrite_all

_DATA = Has.READ | Has.CHECKED | Has.REDUCE


def simplify_all(roots: Sequence[Expr], facts: Facts | None = None) -> tuple[Expr, ...]:
    known = facts or Facts()
    return rewrite_all(roots, lambda node: _simplify_node(node, known), None, known.simplified)


def simplify(root: Expr, facts: Facts | None = None) -> Expr:
    """Return an expression with the same value wherever ``facts`` hold."""
    if type(root) is Const:
        return root
    if facts is None:
        return _simplify_anywhere(root)
    known = facts.simplified.get(root)
    return simplify_all((root,), facts)[0] if known is None else known


@functools.lru_cache(maxsize=1024)
def _simplify_anywhere(root: Expr) -> Expr:
    return simplify_all((root,))[0]


def _simplify_node(node: Expr, facts: Facts) -> Expr | None:
    if node.has & _DATA or type(node) is Const:
        return None
    match node:
        case Binary(operator, left, right) if left.dtype == INDEX:
            if operator in ("+", "-", "*"):
                normal = _normal_form(node)
                return to_expr(_rejoin(to_polynomial(node), facts)) if normal is None else normal
            if operator in ("//", "%"):
                quotient, remainder = _divide(to_polynomial(left), right, facts)
                return to_expr(quotient if operator == "//" else remainder)
            if operator in ("min", "max"):
                # An expression of sizes keeps one form everywhere, or a loop's extent would not be known.
                known = facts if node.has & Has.AXIS else Facts()
                for smaller, larger in (left, right), (right, left):
                    if known.proves(smaller <= larger):
                        return smaller if operator == "min" else larger
            if operator in COMPARISONS:
                return facts.decide(node)
        case Call("negate") if node.dtype == INDEX:
            return to_expr(to_polynomial(node))
        case Var() if node in facts.ranges:
            first, last = map(to_polynomial, facts.ranges[node])
            if not poly.add(first, last, -1):
                return to_expr(first)
    return None


@functools.lru_cache(maxsize=4096)
def _normal_form(node: Expr) -> Expr | None:
    """Return a sum or product as it is written anywhere, or None if that may depend on the facts."""
    value = to_polynomial(node)
    remainders = [atom for atom in poly.atoms(value) if atom.__class__ is Binary and atom.operator == "%"]
    quotients = [atom for atom in poly.atoms(value) if atom.__class__ is Binary and atom.operator == "//"]
    return None if remainders and quotients else to_expr(value)


def _rejoin(value: Polynomial, facts: Facts) -> Polynomial:
    """Turn ``(a // b) * b + a % b`` back into ``a``, as when a fused axis indexes a flat buffer."""
    for atom in poly.atoms(value):
        if isinstance(atom, Binary) and atom.operator == "%" and facts.proves(atom.right > 0):
            scale, _ = poly.factor_out(value, atom)
            quotient = atom.left // atom.right
            if not any(part is quotient for part in poly.atoms(value)):
                quotient = to_expr(_divide(to_polynomial(atom.left), atom.right, facts)[0])
            own = {x for x in poly.atoms(to_polynomial(quotient)) if getattr(x, "operator", "") == "//"}
            nothing = to_polynomial(atom.left - quotient * atom.right - atom)
            joined = poly.add(value, poly.multiply(scale, nothing))
            if own and own.isdisjoint(poly.atoms(joined)):
                return _rejoin(joined, facts)
    return value


def _divide(dividend: Polynomial, divisor: Expr, facts: Facts) -> tuple[Polynomial, Polynomial]:
    """Return the floor quotient and the remainder."""
    terms = to_polynomial(divisor)
    whole: Polynomial = {}
    rest = dividend
    if facts.proves(divisor > 0):
        if len(terms) == 1:
            whole, rest = _split_multiples(dividend, *next(iter(terms.items())))
        else:
            whole, rest = _long_division(dividend, terms)
        if facts.is_nonnegative(rest) and facts.proves(to_expr(rest) < divisor):
            return whole, rest
        if isinstance(divisor, Const) and (found := _divide_by_constant(rest, divisor.value, facts)):
            return poly.add(whole, found[0]), found[1]
    numerator = to_expr(rest)
    if numerator is ZERO:
        return whole, {}
    return poly.add(whole, to_polynomial(numerator // divisor)), to_polynomial(numerator % divisor)


def _split_multiples(value: Polynomial, factors: poly.Monomial, scale: int) -> tuple[Polynomial, Polynomial]:
    """Divide the terms that are multiples of ``scale * factors``, and return them and the others."""
    whole: Polynomial = {}
    rest: Polynomial = {}
    for monomial, coefficient in value.items():
        others = poly.without(monomial, factors)
        if others is not None and coefficient % scale == 0:
            whole[others] = coefficient // scale
        else:
            rest[monomial] = coefficient
    return whole, rest


def _long_division(value: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Divide by a sum such as ``n + 1``, if that leaves fewer terms."""
    whole, _ = _split_multiples(value, *max(divisor.items(), key=lambda term: len(term[0])))
    rest = poly.add(value, poly.multiply(whole, divisor), -1)
    return (whole, rest) if len(rest) < len(value) else ({}, value)


def _divide_by_constant(
    value: Polynomial, divisor: int, facts: Facts
) -> tuple[Polynomial, Polynomial] | None:
    low, high = facts.span(to_expr(value))
    if math.isfinite(low) and math.isfinite(high) and low // divisor == high // divisor:
        quotient = int(low // divisor)
        return poly.constant(quotient), poly.add(value, {(): -quotient * divisor})
    # (8 * a + b) // 16 is a // 2 when 0 <= b < 8: the small part never carries.
    for step in sorted({math.gcd(c, divisor) for m, c in value.items() if m} - {1, divisor}, reverse=True):
        coarse, fine = _split_multiples(value, (), step)
        if facts.is_nonnegative(fine) and facts.proves(to_expr(fine) < step):
            quotients, remainder = _divide(coarse, fold.index(divisor // step), facts)
            return quotients, poly.add(fine, remainder, step)
    match to_expr(value):
        case Binary("//", inner, Const(first)) as numerator if first > 0:
            whole = _divide(to_polynomial(inner), fold.index(first * divisor), facts)[0]
            return whole, to_polynomial(numerator % divisor)
        case Binary("%", inner, Const(period)) as numerator if period > 0 and period % divisor == 0:
            whole = to_polynomial(numerator // divisor)
            return whole, _divide(to_polynomial(inner), fold.index(divisor), facts)[1]
    return None
