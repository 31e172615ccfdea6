"""Visit and rewrite expressions. Every walk is iterative, and meets a shared node once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tedsl.ir import fold
from tedsl.ir.expr import (
    Binary,
    Bitcast,
    Call,
    Cast,
    Checked,
    Expr,
    Has,
    Load,
    Read,
    Reduce,
    Reducer,
    Select,
)

Filter = Callable[[Expr], Any]


def post_order(roots: Iterable[Expr], enter: Filter | None = None) -> list[Expr]:
    """List the nodes under ``roots``, operands first. A node that ``enter`` refuses is left out whole."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, finished = pending.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            if enter is None or enter(node):
                pending.append((node, True))
                for operand in reversed(node.operands):
                    if operand not in seen:
                        pending.append((operand, False))
    return order


def reads(roots: Iterable[Expr]) -> list[Read]:
    return [node for node in post_order(roots, lambda node: node.has & Has.READ) if type(node) is Read]


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in post_order(roots, lambda node: node.has & Has.READ) if type(node) is Load]


def with_operands(node: Expr, operands: Sequence[Expr]) -> Expr:
    """Return ``node`` with other operands, folded."""
    for new, old in zip(operands, node.operands, strict=True):
        if new is not old:
            break
    else:
        return node
    match node:
        case Binary("<<" | ">>" as operator):
            return Binary(operator, *operands)
        case Binary(operator):
            return fold.binary(operator, *operands)
        case Load(buffer):
            return Load(buffer, tuple(operands[:-1]), operands[-1])
        case Read(tensor):
            return Read(tensor, tuple(operands))
        case Select():
            return fold.select(*operands)
        case Call(function) if function in fold.FUNCTIONS:
            return fold.call(function, *operands)
        case Call(function):
            return Call(function, tuple(operands))
        case Cast(dtype):
            return fold.cast(operands[0], dtype)
        case Bitcast(dtype):
            return Bitcast(dtype, operands[0])
        case Checked(_, _, site):
            return Checked(operands[0], operands[1], site, tuple(operands[2:]))
        case Reduce(reducer, _, axes, _, index):
            return Reduce(reducer, tuple(operands[1:]), axes, operands[0], index)
    raise TypeError(f"{type(node).__name__} has no operands")


def rewrite_all(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr | None] | None = None,
    enter: Filter | None = None,
    done: dict[Expr, Expr] | None = None,
) -> tuple[Expr, ...]:
    """Rebuild ``roots`` from the leaves up, passing each rebuilt node through ``rule``.

    ``rule`` returns a replacement or None. Nodes that ``enter`` refuses stay as they are. ``done``
    holds results that are already known, and receives the new ones.
    """
    results = {} if done is None else done
    for node in post_order(roots, lambda node: node not in results and (enter is None or enter(node))):
        rebuilt = with_operands(node, [results.get(operand, operand) for operand in node.operands])
        replacement = None if rule is None else rule(rebuilt)
        results[node] = rebuilt if replacement is None else replacement
    return tuple(results.get(root, root) for root in roots)


def rewrite(
    root: Expr,
    rule: Callable[[Expr], Expr | None] | None = None,
    enter: Filter | None = None,
    done: dict[Expr, Expr] | None = None,
) -> Expr:
    """``rewrite_all`` for one root."""
    return rewrite_all((root,), rule, enter, done)[0]


def substitute_all(roots: Sequence[Expr], values: Mapping[Any, Expr]) -> tuple[Expr, ...]:
    """Replace free variables, all at once."""
    variables = frozenset(values)
    return rewrite_all(roots, None, lambda node: not variables.isdisjoint(node.free), dict(values))


def substitute(root: Expr, values: Mapping[Any, Expr]) -> Expr:
    return substitute_all((root,), values)[0]


def combine(reducer: Reducer, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    """Apply ``reducer`` to two tuples of values."""
    values = dict(zip((*reducer.left, *reducer.right), (*left, *right), strict=True))
    return substitute_all(reducer.results, values)
