"""Freeze a schedule for one kernel: check it against the arguments, and settle every placement.

Whether a placement can be honoured depends on all the other primitives, so it is decided here and not
when the primitive is called. What this returns is valid, and lowering only writes it down.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.codegen.lower.arguments import Arguments, bind_arguments
from tedsl.codegen.lower.auto_unroll import unroll_short_loops
from tedsl.codegen.lower.bounds import infer_bounds
from tedsl.codegen.lower.dependences import find_predecessors, reuse_in_place
from tedsl.codegen.lower.ordering import Unit, order_stages, try_order
from tedsl.codegen.lower.placement import Conflict, Nests, ShortLoop, Unread, place_stages
from tedsl.errors import ScheduleError, located
from tedsl.ir.stmt import Buffer
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.schedules.frozen import FrozenSchedule, FrozenStage, snapshot
from tedsl.schedules.schedule import Schedule
from tedsl.target import Target


class PlacementWarning(UserWarning):
    """Later primitives made a ``compute_at`` or ``compute_with`` impossible: it became ``compute_root``."""


@dataclass(frozen=True, eq=False)
class ValidSchedule:
    """A schedule whose every placement holds, with the bounds and the order that prove it."""

    schedule: FrozenSchedule
    arguments: Arguments
    nests: Nests
    order: tuple[Unit, ...]
    reused: tuple[tuple[Tensor, Buffer], ...]
    """The tensors that are kept in an output's buffer, as ``store_in`` asked."""


def freeze(
    schedule: Schedule, args: Sequence[Any], target: Target, overwrites: Mapping[Tensor, Tensor]
) -> ValidSchedule:
    """Return what will run. A stage whose placement cannot hold goes to the root, with a warning."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(
            located(f"expected a schedule from te.create_schedule or te.auto_schedule, not {schedule!r}")
        )
    listed = args if isinstance(args, list | tuple) else ()
    frozen = snapshot(schedule, [each for each in listed if isinstance(each, Tensor)])
    arguments = bind_arguments(frozen, args, overwrites)
    while True:
        try:
            valid = _validated(frozen, arguments, target)
            unroll_short_loops(valid.nests, valid.order)
            return valid
        except Conflict as conflict:
            stage = _misplaced(conflict.stage, frozen)
            if not stage.placement:
                raise ScheduleError(located(f"{stage.name!r} cannot run as scheduled: {conflict}")) from None
            message = (
                f"{stage.name!r} is computed on its own, and not where {stage.placement.primitive} put it: "
                f"{conflict}. What runs is the trace followed by s[{stage.name!r}].compute_root()"
            )
            if not isinstance(conflict, Unread):
                warnings.warn(message, PlacementWarning, stacklevel=2)
            frozen = frozen.at_root(stage)


def _validated(schedule: FrozenSchedule, arguments: Arguments, target: Target) -> ValidSchedule:
    """Raise ``Conflict`` if a placement cannot hold, and ``ScheduleError`` if a donation cannot."""
    whole = {tensor.op for tensor, buffer in arguments.tensors if buffer in arguments.outputs}
    nests = _bounded(schedule, whole, dict(arguments.tensors) if target.kind == "llvm" else {})
    before = find_predecessors(nests, arguments.overwrites)
    # `store_in` is a hint, which holds only if it leaves the stages an order.
    reused, stricter = reuse_in_place(nests, arguments.tensors, arguments.outputs, before)
    if reused and (order := try_order(nests, stricter)):
        return ValidSchedule(schedule, arguments, nests, order, tuple(reused))
    return ValidSchedule(schedule, arguments, nests, order_stages(nests, before), ())


def _bounded(
    schedule: FrozenSchedule, whole: Collection[Operation], addresses: Mapping[Tensor, Buffer]
) -> Nests:
    """Place the stages and infer their bounds. One whose loop is too short to share computes more."""
    widened: set[Operation] = set()
    while True:
        nests = place_stages(schedule)
        for op in widened:
            nests[op].is_widened = True
        try:
            infer_bounds(nests, whole, addresses)
            return nests
        except ShortLoop as conflict:
            place = conflict.stage.placement
            if place is None or place.host in widened or not isinstance(place.host, ComputeOp):
                raise
            widened.add(place.host)


def _misplaced(blamed: FrozenStage, schedule: FrozenSchedule) -> FrozenStage:
    """If the stage is at the root already, the blame lies with one that shares its loops."""
    placed = {stage: stage.placement for stage in schedule.stored if stage.placement}
    followers = (stage for stage, at in placed.items() if at.shares_loops and at.host is blamed.origin_op)
    return blamed if blamed in placed else next(followers, None) or next(iter(placed), blamed)
