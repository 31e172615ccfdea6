"""Make a bad index show in the results, since the host learns of it only later."""

from __future__ import annotations

import math
from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels, nested, thread_nest
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import FALSE, TRUE, Expr, Load
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Report,
    Stmt,
    Store,
    map_statements,
    statements,
)
from tedsl.target import Target


def poison_results(function: Function, target: Target) -> Function:
    """Once a thread has reported a bad index, each float that it hands on is NaN.

    Needs ``gather_threads``.
    """
    return map_kernels(function, _poison)


def _poison(kernel: For) -> Body:
    loops, body = thread_nest(kernel)
    checks = [any(isinstance(each, Report) for each in statements((statement,))) for statement in body]
    if not any(checks):
        return kernel.body
    flag = Buffer("met_bad_index", BOOL, (), "local")

    def poisoned(value: Expr) -> Expr:
        if value.dtype not in FLOATS:
            return value
        return fold.select(Load(flag, (), TRUE), fold.const(math.nan, value.dtype), value)

    def rule(statement: Stmt) -> Body | None:
        match statement:
            case Report(failed) if failed.lanes == 1:
                return (If(failed, (replace(statement, failed=TRUE), Store(flag, (), TRUE))),)
            case Report(failed):
                return statement, Store(flag, (), TRUE, failed)
            case Store(buffer, _, value) if buffer.scope != "local":
                return (replace(statement, value=poisoned(value)),)
            case Combine(values=values, threads=threads) if threads:
                return (replace(statement, values=tuple(map(poisoned, values))),)
        return None

    first = checks.index(True)
    watched = (Allocate(flag), Store(flag, (), FALSE), *map_statements(body[first:], rule))
    return nested(loops, (*body[:first], *watched))
