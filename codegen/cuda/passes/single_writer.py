"""Let one thread make a store that several would repeat."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tedsl.codegen.cuda.launches import THREAD_TAGS, launch_extents, map_kernels
from tedsl.ir import fold
from tedsl.ir.expr import ONE, Expr
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    Let,
    Stmt,
    Store,
    expressions,
    guarded,
    statements,
)
from tedsl.target import Target


def choose_writers(function: Function, target: Target) -> Function:
    """Guard each store with ``index == 0``, for each index that does not tell its writers apart.

    Every thread runs what lies outside a bound loop. Two stores of one value to one place are still
    a race, and two additions are a wrong result.
    """

    def change(kernel: For) -> Body:
        tags = [tag for tag, extent in launch_extents(kernel).items() if extent is not ONE]
        return _visit(kernel.body, tags, (), {})

    return map_kernels(function, change)


def tested_tags(condition: Expr) -> tuple[str, ...]:
    """Return the indices that a guard fixes. Only guards that choose a writer mention them directly."""
    return tuple(tag for tag, index in THREAD_INDICES.items() if index in condition.free)


def _visit(
    body: Body, tags: list[str], bound: tuple[str, ...], born: Mapping[Buffer, tuple[int, tuple[str, ...]]]
) -> Body:
    """``bound`` lists the indices fixed so far, and ``born`` how many there were at each allocation.

    Beside that count stand the indices for which the buffer has separate parts.
    """
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case Allocate(buffer, owners=owners):
                born = {**born, buffer: (len(bound), owners)}
            case For(body=inner, thread=thread):
                inside = (*bound, thread) if thread else bound
                statement = replace(statement, body=_visit(inner, tags, inside, born))
            case If(condition, inner, otherwise):
                inner = _visit(inner, tags, bound + tested_tags(condition), born)
                statement = If(condition, inner, _visit(otherwise, tags, bound, born))
            case Store(buffer) | Instruction(results=[buffer]) if buffer.scope != "local":
                # What a kernel allocates, each block has for itself.
                sharers = [tag for tag in tags if tag in THREAD_TAGS or buffer not in born]
                start, owners = born.get(buffer, (0, ()))
                fixed = (*owners, *bound[start:]) if buffer.scope == "shared" else bound
                first = fold.conjunction(THREAD_INDICES[tag] == 0 for tag in sharers if tag not in fixed)
                (statement,) = guarded(first, (statement,))
        result.append(statement)
    return _with_their_values(result)


def _with_their_values(body: list[Stmt]) -> Body:
    """Join a writer's stores, and the values that only they need, so that no other thread reads for them."""
    result: list[Stmt] = []
    for position, statement in enumerate(body):
        if isinstance(statement, If) and tested_tags(statement.condition) and result:
            match result[-1]:
                case If(condition, earlier, ()) if condition is statement.condition:
                    statement = If(condition, earlier + statement.body)
                    result.pop()
            rest = statements(body[position + 1 :])
            needed = {variable for each in rest for value in expressions(each) for variable in value.free}
            while result and isinstance(last := result[-1], Let) and last.variable not in needed:
                statement = If(statement.condition, (result.pop(), *statement.body))
        result.append(statement)
    return tuple(result)
