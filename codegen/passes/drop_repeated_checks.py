"""Check each index once."""

from __future__ import annotations

from dataclasses import replace

from tedsl.ir.expr import Expr
from tedsl.ir.stmt import Body, For, Function, If, Report, Stmt, Store, statements
from tedsl.ir.walk import loads
from tedsl.target import Target


def drop_repeated_checks(function: Function, target: Target) -> Function:
    """Remove a report whose condition an earlier one has certainly tested.

    Fused stages that gather with the same label each bring their own check. Only conditions on inputs
    count, since other memory may change in between.
    """
    written = {each.buffer for each in statements(function.body) if isinstance(each, Store)}

    def visit(body: Body, tested: frozenset[Expr]) -> Body:
        kept: list[Stmt] = []
        for statement in body:
            match statement:
                case Report(failed) if failed in tested:
                    continue
                case Report(failed) if all(load.buffer not in written for load in loads((failed,))):
                    tested |= {failed}
                case For():
                    statement = replace(statement, body=visit(statement.body, tested))
                case If(condition, inner, otherwise):
                    statement = If(condition, visit(inner, tested), visit(otherwise, tested))
            kept.append(statement)
        return tuple(kept)

    return function.with_body(visit(function.body, frozenset()))
