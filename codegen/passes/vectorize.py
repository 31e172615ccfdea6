"""Replace vectorised loops by vectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import TRUE, Const, Expr, Has, Lanes, Load, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    Report,
    Stmt,
    Store,
    expressions,
    statements,
    with_expressions,
)
from tedsl.ir.walk import loads, rewrite_all
from tedsl.target import LINE_BYTES, Target

_Private = Mapping[Buffer, Sequence[Expr]]
"""A thread's own buffers, each with the conditions that hold for the elements that are read."""


def vectorize(function: Function, target: Target) -> Function:
    """Put ``lanes(n)`` for the loop's variable, and turn conditions that differ by lane into masks.

    Needs the extents that strip mining leaves. A buffer allocated inside the loop gains a last axis,
    one element a lane. A masked store to a thread's own buffer becomes a select, to stay in registers.
    With mask registers, so does a test of data for each row of an unrolled tile, which would be mispredicted.
    Without them a select costs an instruction and a register, so lanes that nothing reads go without.
    """
    own = {
        s.buffer for s in statements(function.body) if isinstance(s, Allocate) and s.buffer.scope == "local"
    }

    blends = target.kind == "llvm" and "avx512f" not in target.features

    def visit(body: Body, facts: Facts, private: _Private, rows: frozenset[Var]) -> Body:
        result: list[Stmt] = []
        for position, statement in enumerate(body):
            match statement:
                case For(variable, _, Const(count), inner, LoopKind.VECTOR):
                    result += _Vectorizer(variable, count, private, rows, target).body(inner, TRUE, facts)
                case For(variable, begin, end, inner, kind):
                    inside = {} if kind is LoopKind.PARALLEL else private
                    tile = rows | {variable} if kind is LoopKind.UNROLLED else frozenset()
                    within = facts.within(variable, begin, end)
                    result.append(replace(statement, body=visit(inner, within, inside, tile)))
                case If(condition, inner, otherwise):
                    then, other = (visit(each, facts, private, rows) for each in (inner, otherwise))
                    result.append(If(condition, then, other))
                case _:
                    if isinstance(statement, Allocate) and statement.buffer in own:
                        needed = _needed_only_where(statement.buffer, body[position:]) if blends else ()
                        private = {**private, statement.buffer: needed}
                    result.append(statement)
        return tuple(result)

    return function.with_body(visit(function.body, Facts(), {}, frozenset()))


def _needed_only_where(buffer: Buffer, scope: Body) -> Sequence[Expr]:
    """Return the conditions on an element's position without which it is never loaded."""
    guards: list[frozenset[Expr]] = []
    places: set[Sequence[Expr]] = set()
    inner: set[Expr] = set()

    def visit(body: Body, around: frozenset[Expr]) -> None:
        for statement in body:
            for load in loads(expressions(statement)):
                if load.buffer is buffer:
                    guards.append(around)
                    places.add(load.indices)
            match statement:
                case For(variable, body=nested):
                    inner.add(variable)
                    visit(nested, around)
                case If(condition, then, otherwise):
                    visit(then, around.union(fold.conjuncts(condition)))
                    visit(otherwise, around)
                case Store() if statement.buffer is buffer:
                    places.add(statement.indices)
                case Let(variable):
                    inner.add(variable)
                case Combine(results=results):
                    inner.update(results)
                case Store() | Allocate() | Prefetch() | Report():
                    pass
                case _:
                    guards.append(frozenset())

    visit(scope, frozenset())
    if len(places) != 1 or not guards:
        return ()
    changing = inner.difference(*places)
    common = frozenset.intersection(*guards)
    return [each for each in common if not each.has & Has.READ and changing.isdisjoint(each.free)]


class _Vectorizer:
    def __init__(
        self, variable: Var, count: int, private: _Private, rows: frozenset[Var], target: Target
    ) -> None:
        self.rows = rows if "avx512f" in target.features else frozenset()
        self.on_cpu = target.kind == "llvm"
        self.lanes = Lanes(count)
        self.values: dict[Expr, Expr] = {variable: self.lanes}
        self.private = dict(private)
        self.widened: dict[Buffer, Buffer] = {}

    def body(self, body: Body, mask: Expr, facts: Facts) -> Body:
        return tuple(each for statement in body for each in self.statement(statement, mask, facts))

    def statement(self, statement: Stmt, mask: Expr, facts: Facts) -> Sequence[Stmt]:
        new = self.expressions(expressions(statement), mask, facts)
        match statement:
            case Allocate(buffer, origin):
                wide = self.widened[buffer] = replace(
                    buffer, shape=(*buffer.shape, fold.index(self.lanes.count))
                )
                self.private |= {wide: ()} if self.on_cpu or buffer.scope == "local" else {}
                return (Allocate(wide, origin),)
            case For(variable, begin, end, inner):
                return (replace(statement, body=self.body(inner, mask, facts.within(variable, begin, end))),)
            case If(_, inner, otherwise):
                return self.branch(new[0], inner, otherwise, mask, facts)
            case Let(variable):
                wide_variable = self.values[variable] = Var(variable.name, variable.dtype, width=new[0].lanes)
                return (Let(wide_variable, new[0]),)
            case Store():
                return (self.store(statement, new[0], tuple(new[2:]), mask & new[1], facts),)
            case Combine(_, results, _, threads) if threads and new[0].lanes > 1:
                wide_results = tuple(Var(each.name, each.dtype, width=self.lanes.count) for each in results)
                self.values.update(zip(results, wide_results, strict=True))
                return (replace(statement, results=wide_results, values=new),)
            case Report():
                return (with_expressions(statement, (mask & new[0], *new[1:])),)
            case Prefetch(buffer):
                lines = range(0, self.lanes.count, LINE_BYTES // byte_size(buffer.dtype))
                firsts = (rewrite_all(new, None, None, {self.lanes: fold.index(lane)}) for lane in lines)
                return [Prefetch(buffer, indices) for indices in firsts if all(i.lanes == 1 for i in indices)]
        return (with_expressions(statement, new),)

    def branch(
        self, condition: Expr, body: Body, otherwise: Body, mask: Expr, facts: Facts
    ) -> Sequence[Stmt]:
        parts = fold.conjuncts(condition)
        adds = bool(self.rows) and not otherwise and all(map(self.is_accumulation, body))
        masking = {
            part: None
            for part in parts
            if part.lanes > 1 or (adds and part.has & Has.READ and not self.rows.isdisjoint(part.free))
        }
        if not masking:
            return (If(condition, self.body(body, mask, facts), self.body(otherwise, mask, facts)),)
        uniform = fold.conjunction(part for part in parts if part not in masking)
        named: list[Stmt] = []
        varying = condition if otherwise else fold.conjunction(masking)
        if varying.has & Has.READ:
            # Named, so that the stores below cannot change it.
            named = [Let(variable := Var("active", varying.dtype, width=varying.lanes), varying)]
            varying = variable
        inner = (
            *named,
            *self.body(body, mask & varying, facts),
            *self.body(otherwise, mask & ~varying, facts),
        )
        return inner if otherwise or uniform is TRUE else (If(uniform, inner),)

    def is_accumulation(self, statement: Stmt) -> bool:
        return isinstance(statement, Store) and statement.buffer in self.private

    def store(self, store: Store, value: Expr, indices: tuple[Expr, ...], mask: Expr, facts: Facts) -> Store:
        buffer, indices = self.place(store.buffer, indices)
        if mask is not TRUE and self.always_accessible(buffer, indices, facts):
            idle = set(self.expressions(self.private[buffer], TRUE, facts))
            mask = fold.conjunction(each for each in fold.conjuncts(mask) if each not in idle)
            value, mask = fold.select(mask, value, Load(buffer, indices, TRUE)), TRUE
        return replace(store, buffer=buffer, indices=indices, value=value, mask=mask)

    def place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return (self.widened[buffer], (*indices, self.lanes)) if buffer in self.widened else (buffer, indices)

    def always_accessible(self, buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> bool:
        """Whether the lanes that a mask turns off would touch distinct elements that no other thread sees."""
        pairs = zip(indices, buffer.shape, strict=True)
        return (
            buffer in self.private
            and bool(indices)
            and simplify(indices[-1] - self.lanes, facts).lanes == 1
            and all(facts.proves(simplify((index >= 0) & (index < extent), facts)) for index, extent in pairs)
        )

    def is_inside(self, buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> bool:
        """Whether a load in a tile needs no mask, so that the tile's rows can share it."""
        if not self.rows or any(index.has & Has.READ for index in indices):
            return False
        spans = zip(map(facts.span, indices), buffer.shape, strict=True)
        return all(
            isinstance(extent, Const) and 0 <= low <= high < extent.value for (low, high), extent in spans
        )

    def expressions(self, roots: Sequence[Expr], mask: Expr, facts: Facts) -> tuple[Expr, ...]:
        def mask_load(node: Expr) -> Expr | None:
            if not isinstance(node, Load):
                return None
            buffer, indices = self.place(node.buffer, node.indices)
            if (
                mask is TRUE
                or self.is_inside(buffer, indices, facts)
                or self.always_accessible(buffer, indices, facts)
            ):
                return Load(buffer, indices, node.mask)
            if all(index.lanes == 1 for index in indices):
                # The same element for all lanes: its own bounds are a cheaper test than "any lane is on".
                inside = (
                    simplify((i >= 0) & (i < extent), facts)
                    for i, extent in zip(indices, buffer.shape, strict=True)
                )
                return Load(buffer, indices, node.mask & fold.conjunction(inside))
            return Load(buffer, indices, node.mask & mask)

        return rewrite_all(roots, mask_load, None, dict(self.values))
