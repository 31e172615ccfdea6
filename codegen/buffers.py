"""Move a buffer's elements to another buffer, in every statement that touches them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tedsl.ir.expr import Expr, Has, Load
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
from tedsl.ir.walk import rewrite_all


class Relocation(NamedTuple):
    """The new buffer, and where in it an element of the old one goes."""

    buffer: Buffer
    place: Callable[[tuple[Expr, ...]], tuple[Expr, ...]]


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
