"""Do once, before an unrolled loop, the part of a test that is the same for all its elements."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.codegen.cuda.launches import map_kernels, map_loops
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import FLOATS, INDEX
from tedsl.ir.expr import Binary, Const, Expr, Has, Load, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Combine,
    For,
    Function,
    Let,
    LoopKind,
    Stmt,
    Store,
    map_expressions,
    statements,
)
from tedsl.ir.walk import loads, rewrite_all
from tedsl.target import Target


def hoist_tests(function: Function, target: Target) -> Function:
    """Leave each element one 32-bit comparison with a constant, and one choice.

    ``first + lane == label`` becomes ``lane == offset``. Nested choices of a fixed value, as for an ignored
    row and for a bad index, become one. The C compiler does neither. Needs ``expand_lanes``.
    """
    return map_kernels(function, lambda kernel: map_loops(kernel.body, _rule))


def _rule(loop: For, facts: Facts) -> Sequence[Stmt] | None:
    return _Nest(loop).hoisted() if loop.kind is LoopKind.UNROLLED else None


class _Nest:
    def __init__(self, loop: For) -> None:
        self.loop = loop
        self.names: dict[Expr, Var] = {}
        self.unrolled: dict[Var, tuple[int, int]] = {}
        self.changing: set[object] = set()
        """The variables and buffers that the loop sets."""
        for statement in statements((loop,)):
            match statement:
                case For(variable, Const(begin), Const(end), _, LoopKind.UNROLLED):
                    low, high = self.unrolled.get(variable, (begin, end))
                    self.unrolled[variable] = min(low, begin), max(high, end)
                    self.changing.add(variable)
                case For(target) | Let(target) | Store(target) | Allocate(target):
                    self.changing.add(target)
                case Combine(results=results):
                    self.changing.update(results)

    def hoisted(self) -> Body:
        done: dict[Expr, Expr] = {}
        body = map_expressions((self.loop,), lambda roots: rewrite_all(roots, self._rule, None, done))
        return (*(Let(variable, value) for value, variable in self.names.items()), *body)

    def _rule(self, node: Expr) -> Expr | None:
        match node:
            case Binary("==" | "!=", left, right) if left.dtype == INDEX and node.lanes == 1:
                for position, wanted in (left, right), (right, left):
                    if self._is_fixed(wanted) and not position.has & Has.READ:
                        return self._relative(node.operator, position, wanted)
            case Select() if node.dtype in FLOATS and (outer := self._override(node)):
                return self._merged(*outer)
        return None

    def _is_fixed(self, value: Expr) -> bool:
        """Whether ``value`` can be had before the loop. A guard inside might protect any other load."""
        own = all(_is_register(each) and each.buffer not in self.changing for each in loads((value,)))
        return own and value.lanes == 1 and self.changing.isdisjoint(value.free)

    def _named(self, name: str, value: Expr) -> Expr:
        return self.names.setdefault(value, Var(name, value.dtype)) if value.operands else value

    def _relative(self, operator: str, position: Expr, wanted: Expr) -> Expr | None:
        terms = poly.to_polynomial(position)
        steps: poly.Polynomial = {
            key: scale for key, scale in terms.items() if len(key) == 1 and key[0] in self.unrolled
        }
        offset, start = poly.to_expr(steps), poly.to_expr(poly.add(terms, steps, -1))
        facts = Facts()
        for variable, (begin, end) in self.unrolled.items():
            facts = facts.within(variable, fold.index(begin), fold.index(end))
        low, high = facts.span(offset)
        if not steps or not self._is_fixed(start) or low < 0 or high >= 2**31:
            return None
        if isinstance(wanted, Const) and isinstance(start, Const):
            return None
        distance = Binary("-", wanted, start)
        near = fold.cast(distance, "uint64") <= int(high)
        found = fold.select(near, fold.cast(distance, "int32"), fold.const(-1, "int32"))
        return Binary(operator, fold.cast(offset, "int32"), self._named("offset", found))

    def _override(self, node: Expr) -> tuple[Expr, Expr, Expr] | None:
        """For a fixed choice of a fixed value, return when it is taken, that value, and the other."""
        if isinstance(node, Select) and self._is_fixed(node.condition):
            if self._is_fixed(node.then) and not self._is_fixed(node.otherwise):
                return node.condition, node.then, node.otherwise
            if self._is_fixed(node.otherwise) and not self._is_fixed(node.then):
                return ~node.condition, node.otherwise, node.then
        return None

    def _merged(self, taken: Expr, value: Expr, rest: Expr) -> Expr | None:
        inner = self._override(rest)
        if inner is None:
            return None
        either = self._named("overridden", taken | inner[0])
        return Select(either, self._named("override", fold.select(taken, value, inner[1])), inner[2])


def _is_register(load: Load) -> bool:
    return load.buffer.scope == "local" and not load.buffer.shape
