"""Read a library's call off the scalar loops that ``library.product_code`` made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tedsl.codegen.intrinsics.marking import refusal
from tedsl.errors import ScheduleError
from tedsl.ir import fold
from tedsl.ir import polynomial as poly
from tedsl.ir.expr import ONE, TRUE, ZERO, Expr, Has, Load, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer, For, If, Store, statements
from tedsl.ir.walk import loads, substitute


class Operand(NamedTuple):
    """A batch of matrices. The strides, in elements, are of the batch, the rows and the columns."""

    buffer: Buffer
    offset: Expr
    strides: tuple[Expr, Expr, Expr]


class LibraryCall(NamedTuple):
    """``result = left @ right``, or ``+=`` if it ``accumulates``. The host loops over ``repeats``."""

    extents: tuple[Expr, Expr, Expr, Expr]
    """The batch, the rows, the columns and the depth."""
    result: Operand
    left: Operand
    right: Operand
    accumulates: Expr
    condition: Expr
    repeats: dict[Var, Expr]


class _Axis(NamedTuple):
    extent: Expr
    strides: Sequence[Expr]
    """In the result, and in each factor."""


_ROLES = ((True, True, True), (True, True, False), (True, False, True), (False, True, True))
"""Which of the result and the two factors move along the batch, the rows, the columns and the depth."""


def library_call(mark: For) -> LibraryCall | None:
    """Return None for a sum with no terms. Needs ``hoist_guards``, which makes guards the loops' bounds."""

    def refuse(reason: str) -> ScheduleError:
        assert mark.origin and mark.intrinsic
        return refusal(mark.origin, mark.intrinsic, reason)

    everything = list(statements(mark.body))
    loops = [each for each in everything if isinstance(each, For)]
    start, *terms, final = (each for each in everything if isinstance(each, Store))
    if not terms:
        return None
    factors = [load for load in loads((terms[0].value,)) if load.buffer.scope == "global"]
    places = [Load(final.buffer, final.indices, TRUE), factors[0], factors[-1]]
    variables = {loop.variable for loop in loops}
    tests = [each.condition for each in everything if isinstance(each, If)]
    bounds = [bound for loop in loops for bound in (loop.begin, loop.end)]
    if len(terms) > 1 or any(not variables.isdisjoint(each.free) for each in (*tests, *bounds)):
        raise refuse("its loops do not cover a box; tensorize loops that are not split or fused")

    offsets = [simplify(each.buffer.offset(each.indices)) for each in places]
    by_role: list[list[_Axis]] = [[] for _ in _ROLES]
    for loop in loops:
        strides = [line[0] for each in offsets if (line := _linear(each, loop.variable, variables))]
        moves = tuple(loop.variable in each.free for each in offsets)
        if len(strides) < len(offsets) or moves not in _ROLES:
            raise refuse(f"{loop.variable.name} does not step evenly through two of its tensors")
        by_role[_ROLES.index(moves)].append(_Axis(simplify(fold.maximum(loop.end - loop.begin, 0)), strides))
    batches, all_rows, all_columns, depths = map(_merged, by_role)
    if len(depths) > 1:
        raise refuse("the axes of its sum do not merge into one; tensorize a loop further in")
    unit = _Axis(ONE, [ZERO] * len(places))
    rows, columns, depth = (axes[-1] if axes else unit for axes in (all_rows, all_columns, depths))
    *surplus, batch = [*batches, *all_rows[:-1], *all_columns[:-1]] or [unit]
    repeats = {Var("matrix"): axis for axis in surplus}

    operands = []
    for k, sides in enumerate(((rows, columns), (rows, depth), (depth, columns))):
        if not any(each.extent is ONE or each.strides[k] is ONE for each in sides):
            raise refuse(f"neither the rows nor the columns of {places[k].buffer.name!r} are contiguous")
        if any(Facts().proves(each.strides[k] < 0) for each in (*sides, batch)):
            raise refuse(f"it runs backwards through {places[k].buffer.name!r}")
        pairs = (sides, sides[::-1])
        if any(
            a.strides[k] is ONE and Facts().proves((b.strides[k] < a.extent) & (b.extent > 1))
            for a, b in pairs
        ):
            raise refuse(f"its rows in {places[k].buffer.name!r} overlap")
        corner = substitute(offsets[k], {loop.variable: loop.begin for loop in loops})
        corner = sum((counter * axis.strides[k] for counter, axis in repeats.items()), corner)
        own = batch.strides[k], sides[0].strides[k], sides[1].strides[k]
        operands.append(Operand(places[k].buffer, simplify(corner), own))
    return LibraryCall(
        (batch.extent, rows.extent, columns.extent, depth.extent),
        operands[0],
        operands[1],
        operands[2],
        _accumulates(start.value),
        fold.conjunction(tests),
        {counter: axis.extent for counter, axis in repeats.items()},
    )


def _linear(offset: Expr, variable: Var, variables: set[Var]) -> tuple[Expr, Expr] | None:
    line = None if offset.has & Has.READ else poly.linear_in(offset, variable)
    return line if line and variables.isdisjoint(line[0].free) else None


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Join each loop to the one around it, if together they step evenly through every tensor."""
    result: list[_Axis] = []
    for axis in axes:
        outer = result[-1].strides if result else ()
        pairs = zip(outer, axis.strides, strict=False)
        if outer and all(Facts().proves(simplify(a == b * axis.extent)) for a, b in pairs):
            result[-1] = axis._replace(extent=simplify(result[-1].extent * axis.extent))
        else:
            result.append(axis)
    return result


def _accumulates(start: Expr) -> Expr:
    """Return when the register starts from the stored result."""
    if isinstance(start, Select):
        return start.condition if start.then.has & Has.READ else ~start.condition
    return fold.as_expr(bool(start.has & Has.READ))
