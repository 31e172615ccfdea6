"""Do without the blocks whose whole tile lies past the result's edge, as in a last, short chunk."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tedsl.analysis.regions import solve_for
from tedsl.codegen.cuda.launches import BLOCK_TAGS, CLUSTER_TAG, kernels, map_kernels, nested, thread_nest
from tedsl.ir import fold
from tedsl.ir.expr import Binary, Expr, Has, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Body,
    Combine,
    For,
    Function,
    If,
    Instruction,
    Let,
    Report,
    Store,
    guarded,
    statements,
)
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.target import Target


def skip_idle_blocks(function: Function, target: Target) -> Function:
    """Find what must hold for any of a block's threads to store to global memory, or to report.

    In a loop on the host, the grid then ends with the last such block. A tensorized block is also guarded
    by it, since a matrix instruction has no guard and would multiply zeros. Needs ``gather_threads``.
    """
    counters = {
        each.variable
        for each in statements(function.body)
        if isinstance(each, For) and any(kernels(each.body))
    }

    def change(kernel: For) -> Body:
        loops, body = thread_nest(kernel)
        inside = list(statements(body))
        is_tensorized = any(isinstance(each, For) and each.intrinsic for each in inside)
        may_shorten = counters and not any(isinstance(each, Instruction) for each in inside)
        if CLUSTER_TAG in loops or not (is_tensorized or may_shorten):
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
        if may_shorten:
            loops = _shortened(loops, [test for test in common if not counters.isdisjoint(test.free)])
        if is_tensorized:
            body = guarded(simplify(fold.conjunction(common), facts), body)
        return nested(loops, body)

    return map_kernels(function, change)


def _shortened(loops: dict[str, For], tests: list[Expr]) -> dict[str, For]:
    """End each loop over blocks where a test of that loop alone stops holding."""
    loops = dict(loops)
    for test in tests:
        tags = [tag for tag, loop in loops.items() if tag in BLOCK_TAGS and loop.variable in test.free]
        if len(tags) == 1 and (end := _end(test, loops[tags[0]].variable)) is not None:
            loop = loops[tags[0]]
            loops[tags[0]] = replace(loop, end=fold.minimum(loop.end, fold.maximum(end, 0)))
    return loops


def _end(test: Expr, variable: Var) -> Expr | None:
    """Return where ``test`` stops holding for good, if it limits ``variable`` or a quotient of it."""
    while not (solved := solve_for(test, variable)):
        quotients = [x for x in post_order((test,)) if isinstance(x, Binary) and x.operator == "//"]
        outermost = next((each for each in reversed(quotients) if variable in each.free), None)
        if outermost is None:
            return None
        (dividend, divisor), quotient = outermost.operands, Var("quotient")
        (plain,) = rewrite_all((test,), done={outermost: quotient})
        limit = None if variable in plain.free | divisor.free else solve_for(plain, quotient)
        if not limit or limit[0] or not Facts().proves(divisor >= 0):
            return None
        test = dividend < limit[1] * divisor
    return None if solved[0] else simplify(solved[1])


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
