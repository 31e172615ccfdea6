"""The conditions under which each part of an expression is evaluated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Expr, Reduce, Select
from tedsl.ir.walk import Filter, post_order

Path: TypeAlias = frozenset[Expr]
"""Conditions that all hold."""

ALWAYS: Path = frozenset()
_MOST_ALTERNATIVES = 8
_LONGEST = 16


def paths_to(roots: Sequence[Expr], enter: Filter | None = None) -> dict[Expr, list[Path]]:
    """Map each node to its alternatives: it is evaluated exactly when one of them holds."""
    order = post_order(roots, enter)
    paths: dict[Expr, list[Path]] = {node: [] for node in order}
    for root in roots:
        if root in paths:
            paths[root] = [ALWAYS]
    for node in reversed(order):
        for operand, condition in _guarded_operands(node):
            if operand in paths:
                for path in paths[node]:
                    _add(paths[operand], _extended(path, condition))
                if len(alternatives := paths[operand]) > _MOST_ALTERNATIVES:
                    # One shared expression stands for them all, or nested choices would multiply them.
                    paths[operand] = [frozenset.intersection(*alternatives) | {path_condition(alternatives)}]
    return paths


def _extended(path: Path, condition: Expr) -> Path:
    """A long path becomes one condition, so that deeply nested choices take linear time."""
    if condition is TRUE:
        return path
    return path | {condition} if len(path) < _LONGEST else frozenset((path_condition([path]), condition))


def path_condition(alternatives: Sequence[Path]) -> Expr:
    return fold.disjunction(
        fold.conjunction(sorted(path, key=lambda condition: condition.serial)) for path in alternatives
    )


def _guarded_operands(node: Expr) -> list[tuple[Expr, Expr]]:
    match node:
        case Select(condition, then, otherwise):
            return [(condition, TRUE), (then, condition), (otherwise, ~condition)]
        case Reduce(_, values, _, where):
            return [(where, TRUE), *((value, where) for value in values)]
    return [(operand, TRUE) for operand in node.operands]


def _add(alternatives: list[Path], path: Path) -> None:
    for other in alternatives:
        if other <= path:
            return
        if len(other) == len(path) and len(difference := other ^ path) == 2:
            a, b = difference
            if ~a is b:
                _add(alternatives, other & path)
                return
    alternatives[:] = [other for other in alternatives if not path <= other]
    alternatives.append(path)
