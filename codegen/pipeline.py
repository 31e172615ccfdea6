"""From a schedule to the loop IR: build the loops, then run the passes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tedsl.codegen.lower.arguments import Arguments, bind_arguments, preconditions
from tedsl.codegen.lower.assemble import assemble
from tedsl.codegen.lower.bindings import Homes
from tedsl.codegen.lower.bounds import infer_bounds
from tedsl.codegen.lower.dependences import find_predecessors, lodge
from tedsl.codegen.lower.distribute import distribute
from tedsl.codegen.lower.placement import Conflict, Nest, place_stages, stored_stages
from tedsl.codegen.passes.check_first import check_first
from tedsl.codegen.passes.drop_repeated_checks import drop_repeated_checks
from tedsl.codegen.passes.hoist_guards import hoist_guards
from tedsl.codegen.passes.partition import partition_loops
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.codegen.passes.software_pipeline import software_pipeline
from tedsl.codegen.passes.strip_mine import strip_mine
from tedsl.codegen.passes.unroll_limit import limit_unrolling
from tedsl.codegen.passes.vectorize import vectorize
from tedsl.codegen.passes.version_loops import version_loops
from tedsl.errors import ScheduleError, located
from tedsl.ir.stmt import Body, Function
from tedsl.lang.tensor import Tensor
from tedsl.schedules.inlining import expanded
from tedsl.schedules.precision import exact_halves
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.target import Target

Pass = Callable[[Function, Target], Function]
Observer = Callable[[str, Function], Any]

PASSES: tuple[Pass, ...] = (
    drop_repeated_checks,
    check_first,
    strip_mine,
    limit_unrolling,
    hoist_guards,
    partition_loops,
    software_pipeline,
    version_loops,
    vectorize,
    simplify_loops,
)


class PlacementWarning(UserWarning):
    """Later primitives left no way to honour a ``compute_at`` or ``compute_with``, which was undone."""


def lower(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "kernel",
    overwrites: Mapping[Tensor, Tensor] | None = None,
    observe: Observer | None = None,
) -> Function:
    """Return the program that a back end receives. ``observe`` sees it after each step."""
    function = build_loops(schedule, args, target, name, overwrites)
    if observe:
        observe("build_loops", function)
    if target.kind == "cuda":
        from tedsl.codegen.cuda.passes import EARLY_PASSES

        function = run_passes(function, target, EARLY_PASSES, observe)
    return run_passes(function, target, PASSES, observe)


def run_passes(
    function: Function, target: Target, passes: Sequence[Pass], observe: Observer | None = None
) -> Function:
    for each in passes:
        function = each(function, target)
        if observe:
            observe(each.__name__, function)
    return function


def build_loops(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "kernel",
    overwrites: Mapping[Tensor, Tensor] | None = None,
) -> Function:
    """Return the loops exactly as scheduled, still scalar: the form that the verifier reads."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(
            located(f"expected a schedule from te.create_schedule or te.auto_schedule, not {schedule!r}")
        )
    expressions = {stage: expanded(stage) for stage in stored_stages(schedule.stages)}
    bound = bind_arguments(schedule, args, expressions, overwrites or {})
    whole = {schedule._stages[tensor.op] for tensor, buffer in bound.tensors if buffer in bound.outputs}
    addresses = dict(bound.tensors) if target.kind == "llvm" else {}
    # A CPU would convert a narrow copy again at each use, and has no unit that takes it as it is.
    narrow = exact_halves(schedule) if target.kind == "cuda" else set()
    unplaced: set[Stage] = set()
    while True:
        try:
            nests = place_stages(expressions, unplaced)
            infer_bounds(nests, whole, addresses)
            body = _assemble(nests, bound, narrow, target)
            break
        except Conflict as conflict:
            _undo_placement(conflict, list(expressions), unplaced)
    function = Function(
        name, bound.parameters, bound.outputs, body, preconditions(schedule), bound.shared_buffers
    )
    function = simplify_loops(function, target)
    return distribute(function) if target.kind == "cuda" else function


def _assemble(nests: Mapping[Stage, Nest], bound: Arguments, narrow: set[Tensor], target: Target) -> Body:
    """Honour ``store_in`` where that is safe and leaves the stages an order."""
    before = find_predecessors(nests, bound.overwrites)
    lodgers, stricter = lodge(nests, bound.tensors, bound.outputs, before)
    if lodgers:
        with contextlib.suppress(ScheduleError, Conflict):
            return assemble(nests, Homes(nests, (*bound.tensors, *lodgers), narrow), stricter, target)
    return assemble(nests, Homes(nests, bound.tensors, narrow), before, target)


def _undo_placement(conflict: Conflict, stages: Sequence[Stage], unplaced: set[Stage]) -> None:
    """Move the stage to the root. If it is there already, the blame lies with one that follows it."""
    suspects = (conflict.stage, *(guest for guest in conflict.stage._guests if guest._with), *stages)
    stage = next(each for each in suspects if (each._at or each._with) and each not in unplaced)
    unplaced.add(stage)
    primitive = "compute_at" if stage._at else "compute_with"
    message = f"{stage.name!r} is computed on its own, and not where {primitive} put it: {conflict}"
    warnings.warn(message, PlacementWarning, stacklevel=2)
