"""Check that tensorized loops are an instance of a matrix instruction's scalar body."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from tedsl.codegen.intrinsics.marking import refusal
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import TRUE, ZERO, Binary, Const, Expr, Load, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import THREAD_INDICES, For, Store
from tedsl.ir.walk import substitute, substitute_all
from tedsl.schedules.intrinsics import MatrixInstruction


class Tile(NamedTuple):
    """A factor's tile: its first element, and how its indices move with a row or column, and with depth."""

    corner: Load
    across: tuple[Expr, ...]
    down: tuple[Expr, ...]

    def element(self, across: Expr, down: Expr) -> Load:
        steps = zip(self.corner.indices, self.across, self.down, strict=True)
        return Load(self.corner.buffer, tuple(first + a * across + b * down for first, a, b in steps), TRUE)

    def stride(self, steps: Sequence[Expr]) -> Expr:
        return simplify(self.corner.buffer.offset(steps))


class Instance(NamedTuple):
    """One instruction for each iteration of ``repeats``, the loops that are not its own."""

    repeats: list[For]
    accumulators: list[Load]
    left: Tile
    right: Tile


def match_instruction(mark: For, instruction: MatrixInstruction, threads: Mapping[str, For]) -> Instance:
    """Return the operands, or raise a ``ScheduleError``. ``threads`` are the loops of the launch."""

    def refuse(reason: str) -> NoReturn:
        assert mark.origin
        raise refusal(mark.origin, instruction.name, reason)

    loops, body = [], mark.body
    while len(body) == 1 and isinstance(loop := body[0], For):
        if loop.begin is not ZERO or not isinstance(loop.end, Const):
            refuse(f"{loop.variable.name} has {loop.end} iterations, which is no constant; split it")
        loops.append(loop)
        body = loop.body
    terms = _terms(body[0]) if len(body) == 1 and isinstance(body[0], Store) else None
    if terms is None:
        refuse(
            "the marked loops must only add a product of two elements to a thread's accumulators. Keep the "
            "bound loops, and a loop of the sum, outside them, and give other factors a stage of their own"
        )
    accumulator, *factors = terms
    if len({each.dtype for each in factors}) > 1 or factors[0].dtype not in instruction.functions:
        stored = " and ".join(f"{each.buffer.name!r} in {each.dtype}" for each in factors)
        refuse(f"it stores {stored}; convert both to one of {', '.join(instruction.functions)}")
    if any(
        tag not in threads or threads[tag].end is not fold.index(n) for tag, n in instruction.lanes.items()
    ):
        wanted = " and ".join(f"{extent} iterations to {tag}" for tag, extent in instruction.lanes.items())
        refuse(f"its lanes are not those of a warp; bind {wanted}, and the warps to threadIdx.z")

    lanes = {THREAD_INDICES[tag]: threads[tag].variable for tag in instruction.lanes}
    choices = ([each for each in loops if int(each.end) == n] for n in instruction.loops.values())
    for own in itertools.product(*choices):
        roles = lanes | dict(zip(instruction.loops, (each.variable for each in own), strict=True))
        element, row, column, depth = substitute_all(
            (instruction.element, instruction.row, instruction.column, instruction.depth), roles
        )
        accumulators = _accumulators(accumulator, own, element)
        for first, second in (factors, factors[::-1]) if accumulators and len(set(own)) == len(own) else ():
            left = _tile(first, row, depth, list(roles.values()))
            right = _tile(second, column, depth, list(roles.values()))
            if left and right:
                return Instance([each for each in loops if each not in own], accumulators, left, right)
    extents = ", ".join(f"{variable.name} of {extent}" for variable, extent in instruction.loops.items())
    refuse(
        f"it multiplies {factors[0]} by {factors[1]}, which is not the instruction's layout. Split the axes "
        f"into loops over {extents}, with the row at {instruction.row} and the column at {instruction.column}"
    )


def _terms(store: Store) -> tuple[Load, Load, Load] | None:
    """Return ``c, a, b`` if the statement is ``c += a * b``, in float32 and in a thread's own memory."""
    own = Load(store.buffer, store.indices, TRUE)
    if own.dtype != "float32" or own.buffer.scope != "local" or own.lanes > 1 or store.mask is not TRUE:
        return None
    match fold.uncast(store.value):
        case Binary("+", total, term) if fold.uncast(total) is own:
            match fold.uncast(term):
                case Binary("*", left, right):
                    a, b = fold.uncast(left), fold.uncast(right)
                    if isinstance(a, Load) and isinstance(b, Load) and a.mask is b.mask is TRUE:
                        return own, a, b
    return None


def _accumulators(accumulator: Load, loops: Sequence[For], element: Expr) -> list[Load]:
    """Return the accumulators in the instruction's order, or none unless there is one for each element."""
    if any((each.variable in accumulator.free) != (each.variable in element.free) for each in loops):
        return []
    spatial = [each for each in loops if each.variable in element.free]
    found: dict[int, Load] = {}
    for point in itertools.product(*(range(int(each.end)) for each in spatial)):
        values = {each.variable: fold.index(value) for each, value in zip(spatial, point, strict=True)}
        indices = tuple(map(simplify, substitute_all(accumulator.indices, values)))
        found[int(substitute(element, values))] = Load(accumulator.buffer, indices, TRUE)
    return [found[number] for number in sorted(found)]


def _tile(factor: Load, across: Expr, down: Expr, variables: Sequence[Var]) -> Tile | None:
    """Return None unless ``variables`` move each index only by multiples of ``across`` and ``down``."""
    corner = tuple(map(simplify, substitute_all(factor.indices, dict.fromkeys(variables, ZERO))))
    steps = (tuple(_step(index, coordinate) for index in factor.indices) for coordinate in (across, down))
    tile = Tile(Load(factor.buffer, corner, TRUE), *steps)
    expected = tile.element(across, down).indices
    return (
        tile if all(simplify(a - b) is ZERO for a, b in zip(factor.indices, expected, strict=True)) else None
    )


def _step(index: Expr, coordinate: Expr) -> Expr:
    """Return the slope of ``index`` in the variable that moves ``coordinate`` by 1."""
    unit = next(monomial for monomial, scale in poly.to_polynomial(coordinate).items() if scale == 1)
    return fold.index(poly.to_polynomial(index).get(unit, 0))
