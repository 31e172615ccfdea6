"""Take the guards out of all but the first and last steps of a thread's loop."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.cuda.launches import map_loops
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.ir import fold
from tedsl.ir.expr import Binary, Expr, Has
from tedsl.ir.facts import Facts, slack
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Body,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    Store,
    expressions,
    statements,
)
from tedsl.ir.walk import post_order
from tedsl.target import Target

_EDGES = ((0, 1), (1, 0), (1, 1), (0, 2), (1, 2))
"""Steps to peel from the start and the end. A row that starts early may end in either of its last two."""
_LARGEST_BODY = 100


def peel_edges(function: Function, target: Target) -> Function:
    """Peel the steps in which some thread's vector may be incomplete, so that the others need no test.

    Their loads then issue together. Unlike ``partition_loops``, this cuts at the same step in every thread,
    so an unrolled loop keeps constant bounds. Needs ``gather_threads``.
    """
    return simplify_loops(function.with_body(map_loops(function.body, _rule)), target)


def _rule(loop: For, facts: Facts) -> Body | None:
    in_order = loop.kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
    return _peeled(loop, facts) if in_order and _is_innermost(loop) else None


def _is_innermost(loop: For) -> bool:
    inside = list(statements(loop.body))
    return len(inside) <= _LARGEST_BODY and all(
        isinstance(each, Store | Let | If | Allocate | Prefetch) for each in inside
    )


def _peeled(loop: For, facts: Facts) -> Body:
    variable, begin, end = loop.variable, loop.begin, loop.end
    values = (value for statement in statements(loop.body) for value in expressions(statement))
    guards = [
        node
        for node in post_order(values, lambda node: variable in node.free)
        if isinstance(node, Binary) and not node.has & Has.READ and slack(node) is not None
    ]

    def decided(edges: tuple[int, int]) -> int:
        if facts.proves(end - begin <= sum(edges)):
            return 0
        return sum(map(facts.within(variable, begin + edges[0], end - edges[1]).proves, guards))

    head, tail = max(_EDGES, key=decided)
    if not guards or not decided((head, tail)):
        return (loop,)
    first: Expr = simplify(fold.minimum(begin + head, end), facts) if head else begin
    last: Expr = simplify(fold.maximum(end - tail, first), facts) if tail else end
    parts = (begin, first), (simplify(begin + head), simplify(end - tail)), (last, end)
    return tuple(replace(loop, begin=start, end=stop) for start, stop in parts if start is not stop)
