"""Turn the bound loops of a launch into its indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import launch_extents, map_kernels, nested, thread_loops
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Expr, Has, Load, Var
from tedsl.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Barrier,
    Body,
    Combine,
    For,
    Function,
    If,
    Let,
    Stmt,
    expressions,
    guarded,
    map_expressions,
    statements,
    with_expressions,
)
from tedsl.ir.walk import rewrite_all, substitute_all
from tedsl.target import Target


def gather_threads(function: Function, target: Target) -> Function:
    """Leave one loop for each index, outermost in the launch, around the code of one thread.

    A loop that was shorter than the launch becomes a guard, which stays inside every barrier and
    every combination.
    """
    return simplify_loops(map_kernels(function, _gather), target)


def _gather(kernel: For) -> Body:
    extents, bound = launch_extents(kernel), thread_loops(kernel.body)
    loops = {}
    for tag, extent in extents.items():
        first = next(loop for loop in bound if loop.thread == tag)
        loops[tag] = replace(first, variable=Var(first.variable.name), end=extent)
    values: dict[Var, Expr] = {
        index: loops[tag].variable if tag in loops else ZERO for tag, index in THREAD_INDICES.items()
    }
    values |= {loop.variable: loops[loop.thread].variable for loop in bound if loop.thread}
    body = _flatten(kernel.body, extents, {})
    return nested(loops, map_expressions(body, lambda roots: substitute_all(roots, values)))


def _flatten(body: Sequence[Stmt], extents: Mapping[str, Expr], guards: Mapping[str, Expr]) -> Body:
    """``guards`` has a test for each index. An inner loop's test replaces that of an outer one."""
    active = fold.conjunction(guards.values())
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(variable, _, end, inner, thread=str(tag)):
                result += _flatten(
                    inner, extents, {**guards, tag: TRUE if end is extents[tag] else variable < end}
                )
            case For(body=inner) if _involves_others(statement):
                result.append(replace(statement, body=_flatten(inner, extents, guards)))
            case If(condition, inner, otherwise) if _involves_others(statement):
                result.append(
                    If(condition, *(_flatten(side, extents, guards) for side in (inner, otherwise)))
                )
            case Allocate() | Barrier() | Combine() | Let():
                result.append(_masked(statement, active))
            case _:
                result += guarded(active, (statement,))
    return tuple(result)


def _involves_others(statement: Stmt) -> bool:
    return any(
        isinstance(each, Barrier)
        or (isinstance(each, Combine) and each.threads)
        or getattr(each, "thread", None)
        for each in statements((statement,))
    )


def _masked(statement: Stmt, active: Expr) -> Stmt:
    """Keep idle threads from memory, in a statement that cannot stand under a guard."""

    def mask(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.buffer.scope != "local":
            return Load(node.buffer, node.indices, active & node.mask)
        return None

    return with_expressions(statement, rewrite_all(expressions(statement), mask, lambda n: n.has & Has.READ))
