"""Keep a stage of the scope "warp" in shared memory, with a part for each row of threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.lower.placement import Loop, Nest
from tedsl.codegen.passes.buffers import Relocation, relocate
from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import Expr
from tedsl.ir.stmt import Allocate, Body, Buffer, Origin, Stmt, map_statements


def separate_warps(body: Body, nests: Sequence[Nest]) -> Body:
    """Index each such buffer first by the loops around it that are bound to threadIdx.y and threadIdx.z."""
    owners: dict[Origin | None, list[Loop]] = {}
    for nest in (each for each in nests if each.stage.per_warp):
        if wrong := next((loop for loop in nest.loops if loop.separates_warps), None):
            message = (
                f"{nest.stage.name!r} is in warp memory, which only the threads along threadIdx.x share, but "
                f'binds {wrong.variable.name} to {wrong.thread}; use the scope "shared"'
            )
            raise ScheduleError(located(message, nest.origin.location))
        owners[nest.origin] = [loop for loop in nest.outer if loop.separates_warps]
    moves: dict[Buffer, Relocation] = {}

    def rule(statement: Stmt) -> Body | None:
        if not isinstance(statement, Allocate) or not (loops := owners.get(statement.origin)):
            return None
        whole = replace(statement.buffer, shape=(*(loop.extent for loop in loops), *statement.buffer.shape))
        moves[statement.buffer] = Relocation(whole, functools.partial(_in_own_part, loops))
        return (replace(statement, owners=tuple(str(loop.thread) for loop in loops)),)

    return relocate(map_statements(body, rule), moves) if owners else body


def _in_own_part(loops: Sequence[Loop], indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return (*(loop.variable for loop in loops), *indices)
