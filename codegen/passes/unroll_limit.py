"""Keep unrolling within bounds."""

from __future__ import annotations

from dataclasses import replace

from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import Const
from tedsl.ir.stmt import Body, For, Function, If, LoopKind, Stmt
from tedsl.schedules.loop_annotations import MOST_UNROLLED
from tedsl.target import Target


def limit_unrolling(function: Function, target: Target) -> Function:
    """Make unrolled loops of symbolic extent serial, and refuse a nest that unrolls too far.

    The back ends write the copies out, so that the loop IR stays short.
    """

    def visit(body: Body, copies: int) -> Body:
        return tuple(one(statement, copies) for statement in body)

    def one(statement: Stmt, copies: int) -> Stmt:
        match statement:
            case For(variable, _, Const(extent), _, LoopKind.UNROLLED, _, origin):
                copies *= extent
                if copies > MOST_UNROLLED and origin:
                    message = (
                        f"unrolling {variable.name} of {origin.name!r}, with the loops around it, makes "
                        f"{copies} copies, and the limit is {MOST_UNROLLED}; split it and unroll less"
                    )
                    raise ScheduleError(located(message, origin.location))
            case For(kind=LoopKind.UNROLLED):
                statement = replace(statement, kind=LoopKind.SERIAL)
            case If(condition, inner, otherwise):
                return If(condition, visit(inner, copies), visit(otherwise, copies))
        if isinstance(statement, For):
            return replace(statement, body=visit(statement.body, copies))
        return statement

    return function.with_body(visit(function.body, 1))
