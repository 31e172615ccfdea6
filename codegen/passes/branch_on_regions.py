"""Evaluate only the piece of a piecewise value that an iteration is in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tedsl.analysis.regions import Boundary, boundary, is_index_test
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, INDEX, working_dtype
from tedsl.ir.expr import FALSE, TRUE, Binary, Call, Cast, Const, Expr, Has, Load, Role, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import Allocate, Body, Buffer, For, Function, If, Let, LoopKind, Stmt, Store
from tedsl.ir.walk import post_order, rewrite
from tedsl.target import Target

_MOST_GROWTH = 1.25
"""How much larger than a value the two sides of a branch may be together. A padded stencil's are twice."""
_MANY_TESTS = 8
_POSITIONS_TRIED = 4
_UNSWITCHED = (LoopKind.SERIAL, LoopKind.UNROLLED, LoopKind.VECTOR)
_DEEPEST = 32

Sink = Callable[[Expr], Stmt]
Bounds = Mapping[Expr, tuple[float, float]]
"""The least and the greatest value that the branches taken so far leave to each position."""


def branch_on_regions(function: Function, target: Target) -> Function:
    """Turn choices among pieces, and sums of pieces that are 0 outside their regions, into branches.

    The branches bisect, so an element costs the logarithm of the number of pieces, and the code stays
    linear in it. Each is the same for all lanes: a vector that straddles regions keeps their choices.
    Needs the extents that strip mining leaves. Partitioning then gives regions loops of their own.
    """
    return function.with_body(_visit(function.body, _Scope(Facts(), (), frozenset())))


class _Scope(NamedTuple):
    facts: Facts
    lanes: tuple[Var, ...]
    unrolled: frozenset[Var]


class _Case(NamedTuple):
    """What a value is while its position lies between ``low`` and ``high``."""

    low: float
    high: float
    value: Expr
    is_final: bool = False


class _Branch(If):
    """A branch of this pass, whose condition is the same in every lane."""


class _ScalarIsQuicker(Exception):
    """A vector has far more tests than lanes, and no branch can decide them for all its lanes."""


def _visit(body: Body, scope: _Scope) -> Body:
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case For(kind=kind) if kind is not LoopKind.INTRINSIC:
                result.append(_loop(statement, scope))
            case If(condition, inner, otherwise):
                result.append(If(condition, _visit(inner, scope), _visit(otherwise, scope)))
            case Store(value=value, mode=mode) if value.has & Has.SELECT and mode != "async":
                result += _Splitter(scope).stored(statement)
            case Let(variable, value) if value.has & Has.SELECT:
                result += _Splitter(scope).named(variable, value, {}, 0)
            case _:
                result.append(statement)
    return tuple(result)


def _loop(loop: For, scope: _Scope) -> Stmt:
    inside = scope._replace(facts=scope.facts.within(loop.variable, loop.begin, loop.end))
    if loop.kind is LoopKind.UNROLLED:
        inside = inside._replace(unrolled=scope.unrolled | {loop.variable})
    if loop.kind is not LoopKind.VECTOR:
        return _unswitched(replace(loop, body=_visit(loop.body, inside)))
    try:
        return _unswitched(replace(loop, body=_visit(loop.body, inside._replace(lanes=(loop.variable,)))))
    except _ScalarIsQuicker:
        return _loop(replace(loop, kind=LoopKind.SERIAL), scope)


def _unswitched(around: For | If) -> Stmt:
    """Lift branches out of a guard, or a loop that they do not depend on, if they are all that it holds."""
    inner = around.body[0] if len(around.body) == 1 else None
    if type(inner) is If and not inner.otherwise:
        inner = _unswitched(inner)
    if not isinstance(inner, _Branch):
        return around
    if isinstance(around, For) and (
        around.kind not in _UNSWITCHED or around.variable in inner.condition.free
    ):
        return around
    then, otherwise = (_unswitched(replace(around, body=side)) for side in (inner.body, inner.otherwise))
    return _Branch(inner.condition, (then,), (otherwise,))


class _Splitter:
    def __init__(self, scope: _Scope) -> None:
        self.scope = scope
        self.boundaries: dict[Expr, Boundary | None] = {}

    def stored(self, store: Store) -> Body:
        return self.evaluate(store.value, lambda value: replace(store, value=value), {}, 0)

    def boundary(self, node: Expr) -> Boundary | None:
        if node not in self.boundaries:
            facts = self.scope.facts
            # A named value may differ from lane to lane.
            known = is_index_test(node) and all(v in facts.ranges or v.role is Role.SIZE for v in node.free)
            self.boundaries[node] = boundary(node, self.scope.lanes, facts) if known else None
        return self.boundaries[node]

    def evaluate(self, value: Expr, sink: Sink, bounds: Bounds, depth: int) -> Body:
        """Return statements that end by handing ``value`` to ``sink``."""
        nodes = _outside_loads(value)
        tests = [node for node in reversed(nodes) if is_index_test(node)]
        for position in self._positions(nodes, len(tests)) if depth < _DEEPEST else ():
            low, high = bounds.get(position) or self.scope.facts.span(position)
            piecewise = self._piecewise(nodes, position)
            for root in _outermost(value, piecewise):
                if cases := self._cases(root, position, low, high):
                    if root is value:
                        return self._branches(cases, position, sink, bounds, depth)
                    buffer = _temporary(root)
                    filled = self._branches(cases, position, _storing(buffer), bounds, depth)
                    rest = rewrite(value, done={root: _loaded(buffer, root)})
                    return (Allocate(buffer), *filled, *self.evaluate(rest, sink, bounds, depth + 1))
        for lane in self.scope.lanes:
            undecided = [t for t in tests if lane in t.free and len(t.free) > 1 and not self.boundary(t)]
            if len(undecided) > max(2 * (self.scope.facts.span(lane)[1] + 1), _MANY_TESTS):
                raise _ScalarIsQuicker
        return (sink(value),)

    def named(self, variable: Var, value: Expr, bounds: Bounds, depth: int) -> Body:
        buffer = _temporary(value)
        *first, last = self.evaluate(value, _storing(buffer), bounds, depth)
        if isinstance(last, Store):
            return (*first, Let(variable, fold.cast(last.value, value.dtype)))
        return (Allocate(buffer), *first, last, Let(variable, _loaded(buffer, value)))

    def _positions(self, nodes: Sequence[Expr], count: int) -> list[Expr]:
        """Return what the choices depend on, the outermost choice's first."""
        found: dict[Expr, None] = {}
        seen: set[Expr] = set()
        for node in reversed(nodes):
            if isinstance(node, Select):
                for test in post_order((node.condition,), lambda n: n.dtype == BOOL and n not in seen):
                    seen.add(test)
                    edge = self.boundary(test)
                    # The back end folds the choices of an unrolled loop, once for each copy.
                    if edge and not (edge.position.free <= self.scope.unrolled and count <= 4 * _MANY_TESTS):
                        found[edge.position] = None
        return list(found)[:_POSITIONS_TRIED]

    def _piecewise(self, nodes: Sequence[Expr], position: Expr) -> dict[Expr, None]:
        """Return the tests of ``position``, and the choices and sums that deciding them makes smaller."""
        found: dict[Expr, None] = {}
        for node in nodes:
            match node:
                case Select(condition):
                    belongs = condition in found
                case Binary("+" | "-" | "&" | "|") | Call("not") | Cast():
                    belongs = any(operand in found for operand in node.operands)
                case _:
                    belongs = (edge := self.boundary(node)) is not None and edge.position is position
            if belongs:
                found[node] = None
        return found

    def _cases(self, root: Expr, position: Expr, low: float, high: float) -> list[_Case]:
        """Cut the range at its middle boundary, if each side then does less work."""
        nodes = _outside_loads(root)
        piecewise = self._piecewise(nodes, position)
        edges = {test: edge for test in piecewise if (edge := self.boundary(test))}
        open_edges = sorted(
            {edge[1:]: edge for edge in edges.values() if edge.divides(low, high)}.values(),
            key=lambda edge: edge[1:3],
        )
        if not open_edges or (len(open_edges) == 1 and open_edges[0].before == open_edges[0].after):
            return []
        pivot = open_edges[len(open_edges) // 2]

        def case(first: float, last: float) -> list[_Case]:
            first, last = max(first, low), min(last, high)
            if first > last:
                return []
            outcomes = ((test, edge.outcome(first, last)) for test, edge in edges.items())
            known: dict[Expr, Expr] = {
                test: TRUE if holds else FALSE for test, holds in outcomes if holds is not None
            }
            value = rewrite(root, _without_second_zero, piecewise.__contains__, known)
            if first == last and _is_atom(position):
                value = rewrite(value, done={position: fold.index(int(first))})
            return [_Case(first, last, value)]

        before, after = case(-math.inf, pivot.first - 1), case(pivot.last + 1, math.inf)
        sides = [_outside_loads(each.value) for each in (*before, *after)]
        shared = set(sides[0]).intersection(*sides[1:]) if len(sides) > 1 else set()
        size = _size(nodes)
        sizes = [_size(side) for side in sides]
        repeated = _size([node for node in shared if node not in piecewise and not isinstance(node, Load)])
        fewer_loads = all(_load_count(side) < _load_count(nodes) for side in sides)
        much_smaller = len(open_edges) >= _MANY_TESTS and max(sizes) <= 0.75 * size
        if sum(sizes) - repeated > _MOST_GROWTH * size or not (fewer_loads or much_smaller):
            return []
        # With symbolic sizes a straddling vector may hold any piece, and splitting it multiplies code.
        within = [
            each._replace(is_final=_size(_outside_loads(each.value)) >= size)
            for each in case(pivot.first, pivot.last)
        ]
        return [*before, *within, *after]

    def _branches(self, cases: list[_Case], position: Expr, sink: Sink, bounds: Bounds, depth: int) -> Body:
        names = {node: Var("common", node.dtype) for node in self._common(cases, position)}
        first = [each for node, name in names.items() for each in self.named(name, node, bounds, depth + 1)]
        bodies: list[Body] = []
        for low, high, value, is_final in cases:
            value, inside = rewrite(value, done=dict(names)), {**bounds, position: (low, high)}
            bodies.append((sink(value),) if is_final else self.evaluate(value, sink, inside, depth + 1))
        body = bodies[-1]
        for each, inner in zip(cases[-2::-1], bodies[-2::-1], strict=True):
            body = (_Branch(position < int(each.high) + 1, inner, body),)
        return (*first, *body)

    def _common(self, cases: Sequence[_Case], position: Expr) -> Iterator[Expr]:
        """Yield the largest computations that every case has, which are then written only once."""
        first, *others = (_outside_loads(each.value) for each in cases)
        everywhere = set(first).intersection(*others).difference(self._piecewise(first, position))
        shared = {node: None for node in first if node in everywhere and _is_work(node) and node.operands}
        return (node for node in _outermost(cases[0].value, shared) if not isinstance(node, Load))


def _is_atom(position: Expr) -> bool:
    return not (isinstance(position, Binary) and position.operator in ("+", "-", "*"))


def _outside_loads(root: Expr) -> list[Expr]:
    """Return the nodes of a value, operands first, but not the indices and masks of its loads."""
    nodes = post_order((root,), lambda node: not isinstance(node, Load))
    operands = (operand for node in nodes for operand in node.operands)
    return [*dict.fromkeys(each for each in (root, *operands) if isinstance(each, Load)), *nodes]


def _outermost(root: Expr, chosen: Mapping[Expr, None]) -> list[Expr]:
    """Return the ``chosen`` nodes that are reached from ``root`` without passing another, or a load."""
    above = post_order((root,), lambda node: node not in chosen and not isinstance(node, Load))
    reached = (root, *(operand for node in reversed(above) for operand in node.operands))
    return [node for node in dict.fromkeys(reached) if node in chosen]


def _is_work(node: Expr) -> bool:
    """Whether a node is more than arithmetic on indices."""
    return bool(node.has & (Has.READ | Has.SELECT)) or node.dtype not in (INDEX, BOOL)


def _size(nodes: Sequence[Expr]) -> int:
    return sum((_is_work(node) or is_index_test(node)) and not isinstance(node, Const) for node in nodes)


def _load_count(nodes: Sequence[Expr]) -> int:
    return sum(isinstance(node, Load) for node in nodes)


def _without_second_zero(node: Expr) -> Expr | None:
    """Adding 0 only turns -0 into 0, so once is enough."""

    def is_zero(value: Expr) -> bool:
        return value.dtype in FLOATS and value is fold.const(0.0, value.dtype)

    match node:
        case Binary("+", Binary("+", a, b) as total, zero) if is_zero(zero) and (is_zero(a) or is_zero(b)):
            return total
    return None


def _temporary(value: Expr) -> Buffer:
    return Buffer("piece", working_dtype(value.dtype), (), "local")


def _storing(buffer: Buffer) -> Sink:
    return lambda value: Store(buffer, (), fold.cast(value, buffer.dtype))


def _loaded(buffer: Buffer, like: Expr) -> Expr:
    return fold.cast(Load(buffer, (), TRUE), like.dtype)
