"""Cut loops where their index conditions change, so that the hot loop tests none."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from tedsl.analysis.regions import solve_for
from tedsl.ir import fold
from tedsl.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Has, Load, Role, Var
from tedsl.ir.facts import Facts, slack
from tedsl.ir.interval import interval
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Barrier,
    Body,
    Combine,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    expressions,
    map_expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import post_order, rewrite_all, substitute
from tedsl.target import Target

_SPREAD = (LoopKind.VECTOR, LoopKind.UNROLLED)
_LARGEST_BODY = 400
"""Statements. Nested partitions multiply the code, so a larger body keeps its guards."""
_LONGEST_WINDOW = 16
_MOST_MOVING_REGIONS = 8
"""Regions whose edges depend on outer loops. With more, finding most of their loops empty would cost more."""
_TYPICAL_SIZE = 1024


def partition_loops(function: Function, target: Target) -> Function:
    """Cut a loop into a head, a steady part in which its guards and masks are decided, and a tail.

    It acts on the innermost real loop that a condition depends on, where that is linear in the
    loop's variable. Masks pass over the short loops of a window. A parallel or fused loop stays whole,
    and chooses between two bodies. A loop that only branches between regions becomes one loop for each.
    Runs before vectorisation, which turns the remaining guards into masks.
    """
    return function.with_body(_partition(function.body, Facts(), target.kind == "llvm"))


def _partition(body: Body, facts: Facts, on_cpu: bool) -> Body:
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For() if regions := _by_region(statement, facts):
                result += _partition(regions, facts, on_cpu)
            case For(variable, begin, end, inner, kind):
                inside = facts.within(variable, begin, end)
                loop = (
                    statement
                    if kind is LoopKind.VECTOR
                    else replace(statement, body=_partition(inner, inside, on_cpu))
                )
                result += (
                    _cut(loop, facts, inside, on_cpu)
                    if kind in (LoopKind.SERIAL, LoopKind.PARALLEL)
                    else (loop,)
                )
            case If(condition, inner, otherwise):
                result.append(
                    If(condition, _partition(inner, facts, on_cpu), _partition(otherwise, facts, on_cpu))
                )
            case _:
                result.append(statement)
    return tuple(result)


def _by_region(loop: For, facts: Facts) -> Body:
    """Return a loop for each side of the branch that is all the body, or nothing."""
    match loop:
        case For(body=(If(condition, then, otherwise),), kind=LoopKind.SERIAL) if otherwise:
            limit = None if condition.has & Has.READ else solve_for(condition, loop.variable)
            if limit is None:
                return ()
            is_begin, edge = limit
            edge = simplify(fold.minimum(fold.maximum(edge, loop.begin), loop.end), facts)
            regions = 1 + sum(isinstance(each, If) and bool(each.otherwise) for each in statements(loop.body))
            if not edge.has & Has.AXIS or regions <= _MOST_MOVING_REGIONS:
                first, second = (otherwise, then) if is_begin else (then, otherwise)
                return replace(loop, end=edge, body=first), replace(loop, begin=edge, body=second)
    return ()


def _cut(loop: For, outside: Facts, inside: Facts, on_cpu: bool) -> Body:
    state = _SteadyState(loop, outside, inside)
    found = state.tests
    limits = {
        condition: limit for condition, test in found.items() if (limit := solve_for(test, loop.variable))
    }
    # Tests that come and go, as on a fused loop, leave no one range. Each iteration then chooses.
    undecided = found.keys() if loop.kind is LoopKind.PARALLEL else state.masks
    periodic = on_cpu and not undecided <= limits.keys()
    if not limits and not periodic:
        return (loop,)
    decided = found if periodic else limits
    everything = list(statements(loop.body))
    meets = any(
        isinstance(each, Barrier) or (isinstance(each, Combine) and each.threads) for each in everything
    )
    launches = any(isinstance(each, For) and each.kind is LoopKind.PARALLEL for each in everything)
    if meets or launches or len(everything) > _LARGEST_BODY:
        return (loop,)
    known: dict[Expr, Expr] = dict.fromkeys(decided, TRUE) | {~condition: FALSE for condition in decided}
    steady = map_expressions(
        loop.body, lambda roots: rewrite_all(roots, None, lambda node: loop.variable in node.free, known)
    )
    steady = map_statements(steady, _without_true_guard)
    # Around a long loop, a test costs less than compiling the guarded body for both ends.
    twice = on_cpu and len({is_begin for is_begin, _ in limits.values()}) > 1
    is_outer = any(
        isinstance(each, For) and each.kind is LoopKind.SERIAL and not _is_window(each) for each in everything
    )
    if periodic or loop.kind is LoopKind.PARALLEL or (twice and is_outer):
        test = fold.conjunction(dict.fromkeys(found[condition] for condition in decided))
        return (replace(loop, body=(If(test, steady, loop.body),)),)
    begin, end = loop.begin, loop.end
    for is_begin, edge in limits.values():
        begin, end = (fold.maximum(begin, edge), end) if is_begin else (begin, fold.minimum(end, edge))
    if begin is not loop.begin:
        begin = simplify(fold.minimum(begin, loop.end), outside)
    end = simplify(fold.maximum(end, begin), outside)
    parts = ((loop.begin, begin, loop.body), (begin, end, steady), (end, loop.end, loop.body))
    return tuple(
        replace(loop, begin=first, end=last, body=body) for first, last, body in parts if first is not last
    )


def _without_true_guard(statement: Stmt) -> Body | None:
    return statement.body if isinstance(statement, If) and statement.condition is TRUE else None


class _SteadyState:
    """``tests`` has, for each condition that ``loop`` decides, when it holds for a whole iteration."""

    def __init__(self, loop: For, outside: Facts, inside: Facts) -> None:
        self.loop, self.outside = loop, outside
        self.tests: dict[Expr, Expr] = {}
        self.masks: set[Expr] = set()
        """Those of the conditions that mask loads."""
        inner = [each for each in statements(loop.body) if isinstance(each, For)]
        counts = collections.Counter(
            variable for variable, *_ in {(e.variable, e.begin.serial, e.end.serial) for e in inner}
        )
        # The parts of a loop that has been cut share its variable.
        self.windows = {each.variable for each in inner if _is_window(each) and counts[each.variable] == 1}
        self._visit(loop.body, inside, (), frozenset())

    def _visit(self, body: Body, facts: Facts, covered: tuple[Var, ...], barred: frozenset[Var]) -> None:
        """A test must hold for all values of ``covered``, and cannot depend on ``barred``."""
        for statement in body:
            match statement:
                case For(variable, begin, end, inner, kind):
                    if (kind in _SPREAD and isinstance(end, Const)) or variable in self.windows:
                        self._visit(inner, facts.within(variable, begin, end), (*covered, variable), barred)
                    else:
                        self._visit(inner, facts, covered, barred | {variable})
                case If(condition, _, otherwise) if otherwise and self.loop.variable in condition.free:
                    pass  # Each side has its own few iterations, and none a steady state.
                case If(condition, inner, otherwise):
                    for guard in () if otherwise else _index_tests([condition], self.loop.variable):
                        if guard.free.isdisjoint(barred | self.windows):
                            self._add(guard, covered, facts)
                    self._add_masks(statement, facts, covered, barred)
                    self._visit(inner + otherwise, facts, covered, barred)
                case _ if not self.windows.issuperset(covered):
                    self._add_masks(statement, facts, covered, barred)

    def _add_masks(
        self, statement: Stmt, facts: Facts, covered: tuple[Var, ...], barred: frozenset[Var]
    ) -> None:
        variable = self.loop.variable
        nodes = post_order(expressions(statement), lambda node: node.has & Has.READ and variable in node.free)
        for mask in _index_tests([node.mask for node in nodes if isinstance(node, Load)], variable):
            if barred.isdisjoint(mask.free) and not self._is_for_outer_loop(mask):
                usual = mask if _usually_holds(mask, facts) else ~mask
                self._add(usual, covered, facts)
                self.masks |= {usual} & self.tests.keys()

    def _add(self, condition: Expr, covered: tuple[Var, ...], facts: Facts) -> None:
        margin = None if condition in self.tests else slack(condition)
        if margin is not None and (reached := interval(to_expr(margin), covered, facts)):
            self.tests[condition] = reached.first >= 0

    def _is_for_outer_loop(self, mask: Expr) -> bool:
        """Whether the loop is a window that a longer one moves, whose steady part then holds all of it."""
        return _is_window(self.loop) and any(
            each in self.outside.ranges
            and self.outside.span(each)[1] >= int(self.loop.end)
            and solve_for(mask, each)
            for each in mask.free
        )


def _index_tests(conditions: Sequence[Expr], variable: Var) -> list[Expr]:
    parts = [part for condition in conditions for part in fold.conjuncts(condition)]
    return [part for part in parts if variable in part.free and not part.has & Has.READ]


def _is_window(loop: For) -> bool:
    short = loop.begin is ZERO and isinstance(loop.end, Const) and loop.end.value <= _LONGEST_WINDOW
    return short and loop.kind is LoopKind.SERIAL


def _is_for_outer_loop(mask: Expr, loop: For, outside: Facts) -> bool:
    """Whether ``loop`` is a window that an outer loop moves, whose steady part then holds all of it."""
    return _is_window(loop) and any(
        each in mask.free and solve_for(mask, each) and outside.span(each)[1] >= int(loop.end)
        for each in outside.ranges
        if isinstance(each, Var)
    )


def _usually_holds(condition: Expr, facts: Facts) -> bool:
    """Guess, from the middle of every loop. A wrong guess makes the steady part short, and nothing worse."""
    point: dict[Expr, Expr] = {}

    def typical(value: Expr) -> Expr:
        sizes = {each: fold.index(_TYPICAL_SIZE) for each in value.free if each.role is Role.SIZE}
        return substitute(value, point | sizes)

    for variable, (first, last) in facts.ranges.items():
        point[variable] = typical((first + last) // 2)
    return typical(condition) is not FALSE
