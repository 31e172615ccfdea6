"""Turn vectors into what a GPU thread has: wide moves of memory, and scalar arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.cuda.masks import in_all_lanes
from tedsl.codegen.cuda.program import ALIGNMENT
from tedsl.codegen.lower.stage_code import named
from tedsl.codegen.passes.buffers import flat_offset
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.dtypes import byte_size, working_dtype
from tedsl.ir.expr import FALSE, TRUE, ZERO, Binary, Const, Expr, Has, Lanes, Load, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    Combine,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Origin,
    Stmt,
    Store,
    expressions,
    with_expressions,
)
from tedsl.ir.walk import combine, rewrite_all
from tedsl.target import Target


def expand_lanes(function: Function, target: Target) -> Function:
    """Give each vector statement an unrolled loop over its lanes, between moves to and from registers.

    The only vectors left are plain copies between consecutive, aligned elements. Where a mask or the
    alignment is in doubt, a test chooses between such a copy and one lane at a time.
    """
    partners = {one: other for pair in function.overwrites for one, other in (pair, pair[::-1])}
    arrays: dict[Expr, Expr] = {}

    def visit(body: Body, facts: Facts) -> Body:
        result: list[Stmt] = []
        fetched: dict[Load, Expr] = {}
        for statement in body:
            match statement:
                case For(variable, begin, end, inner):
                    result.append(replace(statement, body=visit(inner, facts.within(variable, begin, end))))
                case If(condition, inner, otherwise):
                    # A condition on memory may stop holding at the next store.
                    unless = facts if condition.has & Has.READ else facts.assuming(~condition)
                    result.append(If(condition, visit(inner, facts), visit(otherwise, unless)))
                case _ if (count := max((each.lanes for each in expressions(statement)), default=1)) > 1:
                    result += _Expansion(count, facts, arrays, fetched).of(statement)
                case _:
                    result.append(statement)
            if isinstance(statement, Store):
                changed = {statement.buffer, partners.get(statement.buffer)}
                fetched = {load: held for load, held in fetched.items() if load.buffer not in changed}
            elif isinstance(statement, For | If | Barrier):
                fetched = {}
        return tuple(result)

    return function.with_body(visit(function.body, Facts()))


class _Expansion:
    """``arrays`` maps each vector variable to the array that holds it, and ``fetched`` each earlier load."""

    def __init__(self, count: int, facts: Facts, arrays: dict[Expr, Expr], fetched: dict[Load, Expr]) -> None:
        self.lanes, self.facts, self.arrays = Lanes(count), facts, arrays
        self.fetched = fetched
        self.code: list[Stmt] = []
        self.origin: Origin | None = None

    def of(self, statement: Stmt) -> list[Stmt]:
        self.origin = getattr(statement, "origin", None)
        new = rewrite_all(expressions(statement), self.arrays.get, lambda node: node.lanes > 1)
        match statement := _as_masked_copy(with_expressions(statement, new)):
            case Store(buffer, indices, Load(source, place, mask)) if (
                buffer.dtype == source.dtype
                and mask is statement.mask
                and not statement.operator
                and self.is_wide(buffer, indices, TRUE) is self.is_wide(source, place, TRUE) is TRUE
                and (whole := in_all_lanes(mask, self.facts)) is not FALSE
            ):
                self.move(statement, whole)
                return self.code
        match statement := with_expressions(
            statement, rewrite_all(new, self.fetch, lambda n: n.has & Has.READ)
        ):
            case Store():
                self.store(statement)
            case Let(variable, value):
                self.arrays[variable] = self.held(variable.name, working_dtype(value.dtype), value)
            case Combine():
                self.combine(statement)
            case _:
                self.code.append(self.each_lane((statement,)))
        return self.code

    def fetch(self, node: Expr) -> Expr | None:
        """Fetch a load before the loop over lanes, if one access can serve them all."""
        if not isinstance(node, Load) or node.buffer.scope == "local":
            return None
        held = self.fetched.get(node)
        held = self.into_registers(node) if held is None else held
        if held is not None and not any(each.has & Has.READ for each in node.operands):
            self.fetched[node] = held
        return held

    def into_registers(self, node: Load) -> Expr | None:
        if node.lanes == 1:
            variable = Var(f"{node.buffer.name}.value", node.dtype)
            self.code.append(Let(variable, node))
            return variable
        whole = self.is_wide(node.buffer, node.indices, node.mask)
        if whole is FALSE:
            return None
        array = self.array(f"{node.buffer.name}.lanes", node.dtype)
        self.move(Store(array.buffer, array.indices, node), whole)
        return array

    def store(self, store: Store) -> None:
        wide = store.buffer.scope != "local" and not store.operator
        whole = self.is_wide(store.buffer, store.indices, store.mask) if wide else FALSE
        if whole is FALSE:
            self.code.append(self.each_lane((store,)))
        else:
            value = self.held(f"{store.buffer.name}.lanes", store.buffer.dtype, store.value)
            self.move(replace(store, value=value), whole)

    def combine(self, statement: Combine) -> None:
        """Lanes that stay apart are combined across threads one by one. Others are folded together first."""
        reducer, results, values = statement.reducer, statement.results, statement.values
        if results[0].lanes > 1:
            arrays = [self.array(each.name, working_dtype(each.dtype)) for each in results]
            scalars = tuple(Var(each.name, each.dtype) for each in results)
            stores = [
                Store(each.buffer, each.indices, value) for each, value in zip(arrays, scalars, strict=True)
            ]
            self.code.append(self.each_lane((replace(statement, results=scalars), *stores)))
            self.arrays.update(zip(results, arrays, strict=True))
            return
        totals = [Buffer(each.name, working_dtype(each.dtype), (), "local") for each in results]
        current = [fold.cast(Load(total, (), TRUE), v.dtype) for total, v in zip(totals, values, strict=True)]
        for total, first in zip(totals, self.at(values, ZERO), strict=True):
            self.code += [Allocate(total), Store(total, (), first)]
        lets, merged = named(combine(reducer, current, values), "next")
        stores = [Store(total, (), value) for total, value in zip(totals, merged, strict=True)]
        self.code += [self.each_lane((*lets, *stores), first=1), replace(statement, values=tuple(current))]

    def array(self, name: str, dtype: str) -> Load:
        buffer = Buffer(name, dtype, (fold.index(self.lanes.count),), "local")
        self.code.append(Allocate(buffer))
        return Load(buffer, (self.lanes,), TRUE)

    def held(self, name: str, dtype: str, value: Expr) -> Load:
        array = self.array(name, dtype)
        self.code.append(self.each_lane((Store(array.buffer, array.indices, value),)))
        return array

    def move(self, copy: Store, whole: Expr) -> None:
        assert isinstance(copy.value, Load)
        wide = replace(copy, value=Load(copy.value.buffer, copy.value.indices, TRUE), mask=TRUE)
        narrow = replace(wide, mask=copy.mask) if copy.value.mask is copy.mask else copy
        self.code.append(wide if whole is TRUE else If(whole, (wide,), (self.each_lane((narrow,)),)))

    def each_lane(self, body: Sequence[Stmt], first: int = 0) -> For:
        lane = Var("lane")
        scalar = tuple(with_expressions(each, self.at(expressions(each), lane)) for each in body)
        end = fold.index(self.lanes.count)
        return For(lane, fold.index(first), end, scalar, LoopKind.UNROLLED, None, self.origin)

    def at(self, roots: Sequence[Expr], lane: Expr) -> tuple[Expr, ...]:
        return rewrite_all(roots, None, lambda node: node.lanes > 1, {self.lanes: lane})

    def is_wide(self, buffer: Buffer, indices: Sequence[Expr], mask: Expr) -> Expr:
        """Return when an access can be one aligned move."""
        line = poly.linear_in(flat_offset(buffer, indices, self.facts), self.lanes)
        if line is None or line[0] is not fold.index(1):
            return FALSE
        step = min(self.lanes.count, ALIGNMENT // byte_size(buffer.dtype))
        return in_all_lanes(mask, self.facts) & simplify(_residue(line[1], step) % step == 0, self.facts)


def _as_masked_copy(statement: Stmt) -> Stmt:
    """Undo the select that vectorisation puts in place of a mask, where it only copies."""
    match statement:
        case Store(buffer, indices, Select(mask, Load() as source, kept)) if (
            kept is Load(buffer, indices, TRUE) and source.mask is mask
        ):
            return replace(statement, value=source, mask=mask)
    return statement


def _residue(value: Expr, step: int) -> Expr:
    """Return something simpler that is congruent to ``value`` modulo ``step``."""
    total: poly.Polynomial = {}
    for monomial, coefficient in poly.to_polynomial(value).items():
        term = poly.constant(coefficient)
        for atom in monomial:
            match atom:
                case Binary("%", inner, Const(period)) if period and period % step == 0:
                    atom = _residue(inner, step)
            term = poly.multiply(term, poly.to_polynomial(atom))
        total = poly.add(total, term)
    return poly.to_expr({monomial: scale % step for monomial, scale in total.items() if scale % step})
