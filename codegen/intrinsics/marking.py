"""Carry ``tensorize`` from the schedule into the loop IR, as scalar loops inside an INTRINSIC loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tedsl.codegen.lower.placement import Nest
from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import ONE, ZERO, Var
from tedsl.ir.stmt import Body, For, LoopKind, Origin, Stmt, map_statements
from tedsl.schedules.intrinsics import MatrixInstruction
from tedsl.target import Target


def refusal(origin: Origin, intrinsic: str, reason: str) -> ScheduleError:
    message = f"cannot tensorize {origin.name!r} with {intrinsic}: {reason}"
    return ScheduleError(located(message, origin.location))


def check_tensorized(nests: Sequence[Nest], target: Target) -> None:
    """Refuse an intrinsic that the target lacks, or whose loops hold another stage."""
    for nest in nests:
        if nest.intrinsic is None:
            continue
        name, loop = nest.intrinsic.name, nest.tensorized_loop
        if not nest.intrinsic.runs_on(target):
            reason = f"it needs {nest.intrinsic.requirement}, and the target is {target}"
            raise refusal(nest.origin, name, f"{reason}; leave the loops scalar for this target")
        for other in nests:
            if other is not nest and loop in other.path:
                reason = f"{other.stage.name!r} is computed in the loops that it replaces"
                raise refusal(nest.origin, name, f"{reason}; compute that further out")
        if isinstance(nest.intrinsic, MatrixInstruction):
            _check_tiles(nest, nests, name)


def _check_tiles(nest: Nest, nests: Sequence[Nest], name: str) -> None:
    """Each factor needs a tile to itself, since the end of the sum decides where the tile is 0."""
    for read in nest.reads:
        tile = next((each for each in nests if each.stage.origin_op is read.tensor.op), None)
        if tile is None or tile.feeds is not nest or tile.stage.op.reduce_axis:
            reason = f"{read.tensor.name!r} is not a copy in shared memory, computed in the loops of the sum"
            raise refusal(
                nest.origin, name, f'{reason}; use s.cache_read(tensor, "shared", ...) and compute_at'
            )
        if sum(each.tensor.op is read.tensor.op for other in nests for each in other.reads) > 1:
            reason = f"{read.tensor.name!r} is read more than once"
            raise refusal(
                nest.origin, name, f"{reason}; give each factor a copy, with s.cache_read(..., read=0)"
            )


def marked(code: Sequence[Stmt], nest: Nest) -> Body:
    """Wrap all that ``nest`` does from its tensorized loop inwards, and keep the passes from reshaping it."""

    def serial(statement: Stmt) -> Body | None:
        if isinstance(statement, For) and not statement.thread:
            return (replace(statement, kind=LoopKind.SERIAL),)
        return None

    assert nest.intrinsic
    body = map_statements(code, serial)
    return (For(Var("once"), ZERO, ONE, body, LoopKind.INTRINSIC, None, nest.origin, nest.intrinsic.name),)
