"""Find a buffer's elements, and move them to another buffer in every statement that touches them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Binary, Const, Expr, Has, Load
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Prefetch,
    Stmt,
    Store,
    expressions,
    map_statements,
    with_expressions,
)
from tedsl.ir.walk import post_order, rewrite_all


class Relocation(NamedTuple):
    """The new buffer, and where in it an element of the old one goes."""

    buffer: Buffer
    place: Callable[[tuple[Expr, ...]], tuple[Expr, ...]]


def flat_offset(buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> Expr:
    """Return the simplest offset of an element that exists, and so of a buffer that is not empty."""
    offset = simplify(buffer.offset(indices), facts)
    divides = any(isinstance(node, Binary) and node.operator == "%" for node in post_order((offset,)))
    not_empty = fold.conjunction(extent > 0 for extent in buffer.shape) if divides else TRUE
    return offset if isinstance(not_empty, Const) else simplify(offset, facts.assuming(not_empty))


def relocate(body: Body, moves: Mapping[Buffer, Relocation]) -> Body:
    def load(node: Expr) -> Expr | None:
        if isinstance(node, Load) and (move := moves.get(node.buffer)):
            return Load(move.buffer, move.place(node.indices), node.mask)
        return None

    def rule(statement: Stmt) -> Body:
        new = rewrite_all(expressions(statement), load, lambda node: node.has & Has.READ)
        match statement := with_expressions(statement, new):
            case Allocate(buffer) if buffer in moves:
                return (replace(statement, buffer=moves[buffer].buffer),)
            case Store(buffer, indices) if buffer in moves:
                return (
                    replace(statement, buffer=moves[buffer].buffer, indices=moves[buffer].place(indices)),
                )
            case Prefetch(buffer) if buffer in moves:
                return ()
        return (statement,)

    return map_statements(body, rule) if moves else body
