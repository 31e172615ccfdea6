"""Test once whether all of a thread's results lie inside the tensor."""

from __future__ import annotations

from tedsl.codegen.cuda.launches import map_kernels, map_loops
from tedsl.codegen.passes.simplify import simplify_body
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Const, Expr, Has
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Body,
    For,
    Function,
    If,
    LoopKind,
    Store,
    expressions,
    map_expressions,
    statements,
)
from tedsl.ir.walk import loads, rewrite_all
from tedsl.target import Target


def version_tiles(function: Function, target: Target) -> Function:
    """Give the unrolled loops that finish a tensorized product a version without guards, if they load.

    Their loads then issue together. Behind guards, each would wait for the stores before it, and such a
    launch has too few warps to hide that. Needs ``gather_threads``.
    """

    def change(kernel: For) -> Body:
        tensorized = any(isinstance(each, For) and each.intrinsic for each in statements(kernel.body))
        return map_loops(kernel.body, _rule) if tensorized else kernel.body

    return map_kernels(function, change)


def _rule(loop: For, facts: Facts) -> Body | None:
    if loop.kind is not LoopKind.UNROLLED:
        return None
    return _versioned(loop, facts) if _updates_memory(loop) else (loop,)


def _updates_memory(loop: For) -> bool:
    """Whether the thread, alone and in straight code, both reads and writes global memory."""
    inside = list(statements((loop,)))
    stores = [each for each in inside if isinstance(each, Store)]
    straight = all(
        isinstance(each, Store | If) or getattr(each, "kind", None) is loop.kind for each in inside
    )
    sources = loads(value for each in stores for value in expressions(each))
    return straight and all(any(each.buffer.scope == "global" for each in some) for some in (stores, sources))


def _versioned(loop: For, facts: Facts) -> Body:
    inside, within = list(statements((loop,))), facts
    running = []
    for each in inside:
        if isinstance(each, For):
            if each.variable in within.ranges:
                return (loop,)
            running.append(each.variable)
            within = within.within(each.variable, each.begin, each.end)
    guards = [
        each.condition if isinstance(each, If) else each.mask
        for each in inside
        if isinstance(each, If | Store)
    ]
    tests: dict[Expr, Expr] = {}
    for part in (part for guard in guards for part in fold.conjuncts(guard) if not part.has & Has.READ):
        margin = slack(part)
        if margin is not None and (covered := interval(to_expr(margin), running, within)):
            tests[part] = simplify(covered.first >= 0, facts)
    whole = fold.conjunction(dict.fromkeys(tests.values()))
    if isinstance(whole, Const):
        return (loop,)
    known: dict[Expr, Expr] = dict.fromkeys(tests, TRUE)
    unguarded = map_expressions((loop,), lambda roots: rewrite_all(roots, None, None, known))
    return (If(whole, simplify_body(unguarded, facts), (loop,)),)
