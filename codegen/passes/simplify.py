"""Simplify indices and conditions from what the enclosing loops and branches establish."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.ir.expr import FALSE, ONE, TRUE, Const, Expr, Has
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.stmt import (
    Allocate,
    Body,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Report,
    Stmt,
    Store,
    expressions,
    with_expressions,
)
from tedsl.target import Target

_KEPT = (LoopKind.THREAD, LoopKind.KERNEL, LoopKind.INTRINSIC)


def simplify_loops(function: Function, target: Target) -> Function:
    """Also drop branches that are decided, loops of no iteration, and the header of loops of one."""
    return function.with_body(simplify_body(function.body, Facts()))


def simplify_body(body: Sequence[Stmt], facts: Facts) -> Body:
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For():
                result += _loop(statement, facts)
            case If():
                result += _branch(statement, facts)
            case _:
                statement = with_expressions(statement, simplify_all(expressions(statement), facts))
                if not _does_nothing(statement):
                    result.append(statement)
    return () if all(isinstance(statement, Allocate | Let) for statement in result) else tuple(result)


def _does_nothing(statement: Stmt) -> bool:
    return (isinstance(statement, Store) and statement.mask is FALSE) or (
        isinstance(statement, Report) and statement.failed is FALSE
    )


def _loop(loop: For, facts: Facts) -> Body:
    begin, end = simplify_all((loop.begin, loop.end), facts)
    length = simplify(end - begin, facts)
    if isinstance(length, Const) and length.value <= 0:
        return ()
    body = simplify_body(loop.body, facts.within(loop.variable, begin, begin + 1 if length is ONE else end))
    if not body or (length is ONE and loop.kind not in _KEPT):
        return body
    return (replace(loop, begin=begin, end=end, body=body),)


def _branch(branch: If, facts: Facts) -> Body:
    condition = simplify(branch.condition, facts)
    if isinstance(condition, Const):
        return simplify_body(branch.body if condition.value else branch.otherwise, facts)
    body = simplify_body(branch.body, facts.assuming(_lasting(condition)))
    otherwise = (
        simplify_body(branch.otherwise, facts.assuming(_lasting(~condition))) if branch.otherwise else ()
    )
    return (If(condition, body, otherwise),) if body or otherwise else ()


def _lasting(condition: Expr) -> Expr:
    """A condition on memory may stop holding at the next store."""
    return TRUE if condition.has & Has.READ else condition
