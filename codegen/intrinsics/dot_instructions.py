"""Replace the marked loops of ``dot_products`` by a CPU's instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from tedsl.codegen.intrinsics.marking import refusal
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ONE, TRUE, ZERO, Expr, Has, Lanes, Load, Var
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    If,
    Instruction,
    LoopKind,
    Stmt,
    Store,
    map_statements,
    statements,
)
from tedsl.ir.walk import loads, substitute_all
from tedsl.schedules.intrinsics import INTRINSICS, DotProduct
from tedsl.target import Target

CONFIGURE, RELEASE = "llvm.x86.ldtilecfg", "llvm.x86.tilerelease"
CLEAR, LOAD, STORE = "llvm.x86.tilezero", "llvm.x86.tileloadd64", "llvm.x86.tilestored64"


def select_dot_products(function: Function, target: Target) -> Function:
    """Keep the accumulators in registers for all the marked loops, and load each factor once a step."""

    def select(statement: Stmt) -> Body | None:
        if isinstance(statement, For) and isinstance(
            unit := INTRINSICS.get(statement.intrinsic or ""), DotProduct
        ):
            return _Selection(statement, unit).code()
        return None

    if not any(isinstance(each, For) and each.intrinsic for each in statements(function.body)):
        return function
    return function.with_body(_configured(map_statements(function.body, select)))


def _configured(body: Body) -> Body:
    """Set the tile registers up around the largest statements that one thread runs alone.

    A thread that has released them is cheaper to switch, and other libraries configure them differently.
    """
    result: list[Stmt] = []
    for statement in body:
        inside = list(statements((statement,)))
        if not any(isinstance(each, Instruction) and each.function == CLEAR for each in inside):
            result.append(statement)
        elif not any(isinstance(each, For) and each.kind is LoopKind.PARALLEL for each in inside):
            result += Instruction(CONFIGURE), statement, Instruction(RELEASE)
        elif isinstance(statement, If):
            result.append(
                If(statement.condition, _configured(statement.body), _configured(statement.otherwise))
            )
        elif isinstance(statement, For):
            result.append(replace(statement, body=_configured(statement.body)))
    return tuple(result)


class _Selection:
    def __init__(self, mark: For, unit: DotProduct) -> None:
        self.mark, self.unit = mark, unit
        clear, *self.sums = mark.body
        *self.tile, store = statements((clear,))
        assert isinstance(store, Store)
        self.totals = Load(store.buffer, store.indices, TRUE)
        spatial = [each for each in self.tile if isinstance(each, For)]
        count = 1 + unit.has_tiles
        self.own = dict(zip(unit.loops, (each.variable for each in spatial[-count:]), strict=False))
        """The variable of each of the instruction's loops."""
        self.repeats = {each.variable: int(each.end) for each in spatial[:-count]}
        self.points = [
            dict(zip(self.repeats, map(fold.index, point), strict=True))
            for point in itertools.product(*map(range, self.repeats.values()))
        ]
        self.registers = Buffer(
            f"{store.buffer.name}.vectors",
            unit.accumulator,
            (fold.index(len(self.points)), spatial[-1].end),
            "local",
        )

    def refuse(self, reason: str) -> NoReturn:
        assert self.mark.origin
        raise refusal(self.mark.origin, self.unit.name, reason)

    def code(self) -> Body:
        origin, steps = self.mark.origin, self._steps(self.sums)
        numbers = [fold.index(number) for number in range(len(self.points))]
        places = [self._corner(self.totals, point) for point in self.points]
        if self.unit.has_tiles:
            self._check_registers(len(numbers))
            pitch = self._stride(self.totals, "row") * byte_size(self.totals.dtype)
            stores = (Instruction(STORE, (n, place, pitch)) for n, place in zip(numbers, places, strict=True))
            # One statement, so that one configuration covers it.
            body = (*(Instruction(CLEAR, (number,)) for number in numbers), *steps, *stores)
            return (For(Var("once"), ZERO, ONE, body, origin=origin),)
        lanes, zero = Lanes(self.unit.columns), fold.const(0, self.totals.dtype)
        stores_ = (
            Store(place.buffer, (*place.indices[:-1], lanes), Load(self.registers, (n, lanes), TRUE))
            for n, place in zip(numbers, places, strict=True)
        )
        clears = (Store(self.registers, (n, lanes), zero, origin=origin) for n in numbers)
        return (Allocate(self.registers, origin), *clears, *steps, *stores_)

    def _steps(self, body: Sequence[Stmt]) -> Body:
        """Keep the loops that repeat the instruction along the sum, and their guards."""
        result: list[Stmt] = []
        for statement in body:
            if isinstance(statement, If):
                result.append(
                    If(statement.condition, self._steps(statement.body), self._steps(statement.otherwise))
                )
            elif isinstance(statement, For) and statement.variable in self.repeats:
                result += self._steps(statement.body)
            elif isinstance(statement, For) and statement.variable in set(self.own.values()):
                *loops, store = statements((statement,))
                assert isinstance(store, Store)
                own = (each.variable for each in loops if isinstance(each, For))
                self.own = dict(zip(self.unit.loops, own, strict=True))
                result += self._instructions(*self._factors(store))
            elif isinstance(statement, For):
                result.append(replace(statement, body=self._steps(statement.body)))
            else:
                result.append(statement)
        return tuple(result)

    def _factors(self, store: Store) -> tuple[Load, Load]:
        found = [each for each in loads((store.value,)) if each.buffer is not store.buffer]
        left, right = sorted((found[0], found[-1]), key=lambda each: self.own["column"] in each.free)
        terms = self.unit.terms
        layouts = (
            (left, {"term": 1, "step": terms, "column": 0}),
            (right, {"term": 1, "column": terms, "row": 0}),
        )
        for factor, strides in layouts:
            for loop, wanted in strides.items():
                if loop in self.own and (stride := self._stride(factor, loop)) is not fold.index(wanted):
                    self.refuse(
                        f"{self.own[loop].name} must step through {factor.buffer.name!r} by {wanted}, and "
                        f"steps by {stride}; use s.pack to lay out one factor as [..., row, step, term], and "
                        "the other as [..., step, column, term]"
                    )
        return left, right

    def _stride(self, access: Load, loop: str) -> Expr:
        offset = simplify(access.buffer.offset(access.indices))
        line = None if offset.has & Has.READ else linear_in(offset, self.own[loop])
        if line is None or not line[0].free.isdisjoint(self.own.values()):
            self.refuse(
                f"{self.own[loop].name} does not step evenly through {access.buffer.name!r}; use s.pack"
            )
        return line[0]

    def _corner(self, access: Load, point: dict[Var, Expr]) -> Load:
        values = dict.fromkeys(self.own.values(), ZERO) | point
        return Load(access.buffer, simplify_all(substitute_all(access.indices, values)), TRUE)

    def _instructions(self, left: Load, right: Load) -> list[Stmt]:
        function, origin = self.unit.instructions[left.dtype, right.dtype], self.mark.origin
        operands = [(self._corner(left, point), self._corner(right, point)) for point in self.points]
        if not self.unit.has_tiles:
            return [
                Instruction(function, (Load(self.registers, (fold.index(number), ZERO), TRUE), *pair), origin)
                for number, pair in enumerate(operands)
            ]
        pitches = [self._stride(x, loop) * byte_size(x.dtype) for x, loop in ((left, "row"), (right, "step"))]
        held: dict[tuple[Load, int], Expr] = {}
        code: list[Stmt] = []
        for number, pair in enumerate(operands):
            for side, corner in enumerate(pair):
                if (corner, side) not in held:
                    held[corner, side] = fold.index(len(operands) + len(held))
                    code.append(Instruction(LOAD, (held[corner, side], corner, pitches[side]), origin))
            code.append(
                Instruction(function, (fold.index(number), held[pair[0], 0], held[pair[1], 1]), origin)
            )
        self._check_registers(len(operands) + len(held))
        return code

    def _check_registers(self, count: int) -> None:
        if count > self.unit.registers:
            self.refuse(
                f"its {math.prod(self.repeats.values())} tiles of results and their factors need more than "
                f"the {self.unit.registers} tile registers; mark at most 2 by 2 tiles"
            )
