"""Reverse mode through one scalar expression, down to the elements that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tedsl.autodiff.controls import is_stopped
from tedsl.autodiff.rules import RULES, TAKEN
from tedsl.autodiff.stages import is_total
from tedsl.autodiff.terms import Term, add_terms
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import TRUE, Binary, Call, Cast, Const, Expr, Select
from tedsl.ir.walk import post_order


def leaf_adjoints(
    seeds: Sequence[tuple[Expr, Term]], is_leaf: Callable[[Expr], bool], stored: Mapping[Expr, Expr]
) -> dict[Expr, Term]:
    """Given the adjoints of some expressions, return those of the leaves beneath them.

    ``stored`` maps an expression to a read of the same value, so that it is not computed again.
    """
    order = post_order(
        (root for root, _ in seeds), lambda node: node.dtype in FLOATS and not is_stopped(node)
    )
    active: set[Expr] = set()
    for node in order:
        if is_leaf(node) or not active.isdisjoint(node.operands):
            active.add(node)
    pending: dict[Expr, list[Term]] = {}
    for root, term in seeds:
        pending.setdefault(root, []).append(term)
    leaves: dict[Expr, Term] = {}
    for node in reversed(order):
        if node not in active or node not in pending:
            continue
        terms = pending.pop(node)
        adjoint = add_terms(terms)
        if is_leaf(node):
            leaves[node] = adjoint
            continue
        if len(terms) > 1 and adjoint.support is not TRUE and not is_total(node):
            # The sum has lost the guards under which the node's reads are safe.
            adjoint = adjoint.hardened()
        for operand, term in _operand_adjoints(node, adjoint, stored.get(node, node)):
            if operand in active and not term.is_absent:
                pending.setdefault(operand, []).append(term)
    return dict(reversed(leaves.items()))


def _operand_adjoints(node: Expr, adjoint: Term, result: Expr) -> Iterator[tuple[Expr, Term]]:
    match node:
        case Select(condition, then, otherwise):
            yield then, adjoint.under(condition)
            yield otherwise, adjoint.under(~condition)
        case Cast(_, source):
            yield source, adjoint.with_value(fold.cast(adjoint.value, source.dtype))
        case Binary(name) | Call(name):
            if not _keeps_zeros(name, node.operands):
                adjoint = adjoint.hardened()
            values = RULES[name](adjoint.value, result, *node.operands)
            for side, (operand, value) in enumerate(zip(node.operands, values, strict=True)):
                if value is not None:
                    term = adjoint.with_value(value)
                    yield operand, term.under(TAKEN[name](*node.operands)[side]) if name in TAKEN else term


def _keeps_zeros(name: str, operands: Sequence[Expr]) -> bool:
    """Whether the derivative is finite, whatever the data."""
    if name in ("*", "/"):
        scales = operands if name == "*" else operands[1:]
        return any(isinstance(each, Const) and each.value and math.isfinite(each.value) for each in scales)
    return name in ("+", "-", "negate", "round_to_storage", "abs", "max", "min")
