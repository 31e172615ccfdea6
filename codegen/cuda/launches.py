"""The launches in a function, and how many blocks and threads each has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tedsl.ir import fold
from tedsl.ir.expr import ONE, Expr
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Body,
    For,
    Function,
    If,
    LoopKind,
    Report,
    Stmt,
    Store,
    map_statements,
    statements,
)

BLOCK_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
CLUSTER_TAG = "clusterIdx.x"
THREAD_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
WARP = 32


def is_kernel(statement: Stmt) -> bool:
    return isinstance(statement, For) and statement.kind is LoopKind.KERNEL


def kernels(body: Sequence[Stmt]) -> Iterator[For]:
    return (each for each in statements(body) if isinstance(each, For) and is_kernel(each))


def map_kernels(function: Function, change: Callable[[For], Sequence[Stmt]]) -> Function:
    """Give each launch the body that ``change`` returns for it."""

    def rule(statement: Stmt) -> Body | None:
        if isinstance(statement, For) and is_kernel(statement):
            return (replace(statement, body=tuple(change(statement))),)
        return None

    return function.with_body(map_statements(function.body, rule))


def map_loops(body: Body, rule: Callable[[For, Facts], Sequence[Stmt] | None]) -> Body:
    """Replace the outermost loops for which ``rule``, given the ranges around them, returns statements."""

    def visit(body: Body, facts: Facts) -> Body:
        result: list[Stmt] = []
        for statement in body:
            match statement:
                case For() if (changed := rule(statement, facts)) is not None:
                    result += changed
                case For(variable, begin, end, inner):
                    result.append(replace(statement, body=visit(inner, facts.within(variable, begin, end))))
                case If(condition, inner, otherwise):
                    result.append(If(condition, visit(inner, facts), visit(otherwise, facts)))
                case _:
                    result.append(statement)
        return tuple(result)

    return visit(body, Facts())


def thread_loops(body: Sequence[Stmt]) -> list[For]:
    return [each for each in statements(body) if isinstance(each, For) and each.thread]


def launch_extents(kernel: For) -> dict[str, Expr]:
    """Return the extent of each index that the launch binds: that of its longest loop."""
    loops = thread_loops(kernel.body)
    extents = {}
    for tag in THREAD_INDICES:
        if ends := [loop.end for loop in loops if loop.thread == tag]:
            # A launch with no threads is skipped, and with it whatever stands beside the loop.
            ends += [ONE] if _acts_outside(kernel.body, tag) else []
            extents[tag] = simplify(functools.reduce(fold.maximum, ends))
    return extents


def _acts_outside(body: Body, tag: str) -> bool:
    for statement in body:
        match statement:
            case For(body=inner, thread=thread) if thread != tag and _acts_outside(inner, tag):
                return True
            case If(_, inner, otherwise) if _acts_outside(inner + otherwise, tag):
                return True
            case Store(buffer) if buffer.scope != "local":
                return True
            case Report():
                return True
    return False


def thread_nest(kernel: For) -> tuple[dict[str, For], Body]:
    """After ``gather_threads``, return a launch's one loop for each index, and what each thread runs."""
    loops, body = {}, kernel.body
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.thread:
        loops[loop.thread], body = loop, loop.body
    return loops, body


def nested(loops: dict[str, For], body: Sequence[Stmt]) -> Body:
    """The inverse of ``thread_nest``."""
    for loop in reversed(loops.values()):
        body = (replace(loop, body=tuple(body)),)
    return tuple(body)
