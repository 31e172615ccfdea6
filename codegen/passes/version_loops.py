"""Spare a long vector loop the search for one position, such as a row's label."""

from __future__ import annotations

from dataclasses import replace

from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import FALSE, ONE, TRUE, Binary, Const, Expr, Has, Var
from tedsl.ir.polynomial import linear_in
from tedsl.ir.stmt import (
    Body,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    Store,
    expressions,
    map_statements,
    with_expressions,
)
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.target import Target

_LEAST_ITERATIONS = 4
"""The one mispredicted branch costs little, since it waits for no arithmetic."""


def version_loops(function: Function, target: Target) -> Function:
    """Give a store that tests ``position == wanted`` a plain form for the vectors without ``wanted``.

    Runs after partitioning and before vectorisation, on the CPU, and leaves guarded lanes alone.
    """

    def rule(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or loop.kind is not LoopKind.SERIAL:
            return None
        if isinstance(loop.end, Const) and loop.end.value < _LEAST_ITERATIONS:
            return None
        return (replace(loop, body=tuple(_in_vector(each, loop.variable) for each in loop.body)),)

    return function.with_body(map_statements(function.body, rule)) if target.kind == "llvm" else function


def _in_vector(vector: Stmt, counter: Var) -> Stmt:
    if isinstance(vector, If):
        return replace(vector, body=tuple(_in_vector(each, counter) for each in vector.body))
    if not isinstance(vector, For) or vector.kind is not LoopKind.VECTOR:
        return vector
    return replace(vector, body=tuple(_versioned(each, vector, counter) for each in vector.body))


def _versioned(store: Stmt, vector: For, counter: Var) -> Stmt:
    roots = expressions(store) if isinstance(store, Store) else ()
    for node in post_order(roots, lambda node: vector.variable in node.free):
        if isinstance(node, Binary) and node.operator in ("==", "!=") and node.left.dtype == INDEX:
            for position, wanted in (node.left, node.right), (node.right, node.left):
                if wanted.free.isdisjoint((vector.variable, counter)) and not position.has & Has.READ:
                    linear = linear_in(position, vector.variable)
                    if linear is not None and linear[0] is ONE and counter in position.free:
                        return _branch(store, node, wanted - linear[1], vector)
    return store


def _branch(store: Stmt, test: Binary, lane: Expr, vector: For) -> If:
    """``lane`` is where in this vector the wanted position lies, if it does."""

    def given(outcome: Expr) -> Body:
        return (with_expressions(store, rewrite_all(expressions(store), None, None, {test: outcome})),)

    hit = Binary(test.operator, fold.cast(vector.variable, "int32"), fold.cast(lane, "int32"))
    inside = fold.cast(lane, "uint64") < fold.cast(vector.end, "uint64")
    return If(inside, given(hit), given(FALSE if test.operator == "==" else TRUE))
