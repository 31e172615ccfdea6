"""Write math functions out as arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.math import expand_call
from tedsl.ir.expr import Call, Expr, Has
from tedsl.ir.stmt import Body, Combine, Function, Stmt, expressions, map_statements, with_expressions
from tedsl.ir.walk import rewrite_all
from tedsl.target import Target


def expand_math(function: Function, target: Target) -> Function:
    """Leave only what the CPU has instructions for. Runs last: the expansions must not be simplified."""
    done: dict[Expr, Expr] = {}

    def expand(roots: Sequence[Expr]) -> tuple[Expr, ...]:
        return rewrite_all(
            roots,
            lambda node: expand_call(node, target) if isinstance(node, Call) else None,
            lambda node: node.has & Has.CALL,
            done,
        )

    def rule(statement: Stmt) -> Body:
        if isinstance(statement, Combine):
            statement = replace(
                statement, reducer=replace(statement.reducer, results=expand(statement.reducer.results))
            )
        return (with_expressions(statement, expand(expressions(statement))),)

    return function.with_body(map_statements(function.body, rule))
