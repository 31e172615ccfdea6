"""Let a block of a tensorized product stop at once if its whole tile lies past the result's edge."""

from __future__ import annotations

from collections.abc import Iterator

from tedsl.codegen.cuda.launches import BLOCK_TAGS, CLUSTER_TAG, map_kernels, nested, thread_nest
from tedsl.ir import fold
from tedsl.ir.expr import Expr, Has, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, Combine, For, Function, If, Let, Report, Store, guarded, statements
from tedsl.target import Target


def skip_idle_blocks(function: Function, target: Target) -> Function:
    """Guard a block with what must hold for any of its threads to store to global memory, or to report.

    A matrix instruction has no guard, so the idle blocks of a last, short chunk would multiply zeros. Needs
    ``gather_threads``.
    """

    def change(kernel: For) -> Body:
        loops, body = thread_nest(kernel)
        inside = list(statements(body))
        if CLUSTER_TAG in loops or not any(isinstance(each, For) and each.intrinsic for each in inside):
            return kernel.body
        facts = Facts()
        for loop in loops.values():
            facts = facts.within(loop.variable, loop.begin, loop.end)
        threads = tuple(loop.variable for tag, loop in loops.items() if tag not in BLOCK_TAGS)
        named = {each.variable for each in inside if isinstance(each, Let)}
        named.update(result for each in inside if isinstance(each, Combine) for result in each.results)
        effects = list(_needs(body, facts, threads, ()))
        common = [
            test
            for test in (effects[0] if effects else ())
            if named.isdisjoint(test.free) and all(test in set(each) for each in effects)
        ]
        return nested(loops, guarded(simplify(fold.conjunction(common), facts), body))

    return map_kernels(function, change)


def _needs(
    body: Body, facts: Facts, running: tuple[Var, ...], tests: tuple[Expr, ...]
) -> Iterator[tuple[Expr, ...]]:
    """Yield, for each statement that is seen outside the block, tests without which it never acts."""
    for statement in body:
        match statement:
            case For(variable, begin, end, inner):
                yield from _needs(inner, facts.within(variable, begin, end), (*running, variable), tests)
            case If(condition, inner, otherwise):
                yield from _needs(inner, facts, running, (*tests, *_loosest(condition, running, facts)))
                yield from _needs(otherwise, facts, running, tests)
            case Store(buffer, mask=mask) if buffer.scope == "global":
                yield (*tests, *_loosest(mask, running, facts))
            case Report():
                yield tests


def _loosest(condition: Expr, running: tuple[Var, ...], facts: Facts) -> Iterator[Expr]:
    for part in fold.conjuncts(condition):
        margin = None if part.has & Has.READ else slack(part)
        if margin is not None and (covered := interval(to_expr(margin), running, facts)):
            yield covered.last >= 0
