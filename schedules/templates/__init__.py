"""Automatic schedules, written with the public primitives."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tedsl.errors import ScheduleError, located
from tedsl.lang.tensor import ScanOp
from tedsl.schedules.templates.choices import Choices
from tedsl.schedules.templates.registry import TEMPLATES

if TYPE_CHECKING:
    from tedsl.lang.tensor import Tensor
    from tedsl.schedules.schedule import Schedule
    from tedsl.schedules.templates.request import Request
    from tedsl.target import Target


def apply_template(
    outputs: Sequence[Tensor],
    target: Target,
    *,
    choices: Mapping[str, Any] | Choices | None = None,
    rewrites: bool | Collection[str] = True,
    donated: Sequence[Tensor] = (),
) -> Schedule:
    """Return a schedule for any graph.

    ``rewrites`` allows all algebraic rewrites, none, or those named. A ``Choices`` object learns which
    knobs there are. ``donated`` inputs may be overwritten by an output.
    """
    from tedsl.schedules.schedule import create_schedule
    from tedsl.schedules.templates.request import Request
    from tedsl.schedules.templates.steps import StepMismatch

    schedule = create_schedule(list(outputs))
    picks = choices if isinstance(choices, Choices) else Choices(choices)
    allowed = _allowed_rewrites(rewrites)
    request = Request(schedule, target, picks, allowed, tuple(donated))
    if allowed:
        from tedsl.rewrite import DEFAULT_REWRITES

        for name in DEFAULT_REWRITES:
            request.rewrite(name)
        request.rewrite("split_scans" if target.kind == "cuda" else "split_lone_scans")
    try:
        _schedule_graph(request)
    except StepMismatch as mismatch:
        picks.values[mismatch.knob] = False
        return apply_template(outputs, target, choices=picks, rewrites=rewrites, donated=donated)
    for stage in schedule.stages:
        if request.is_custom(stage):
            TEMPLATES[stage.origin_op.tag, target.kind](schedule, stage.output(), target)
    return schedule


def _schedule_graph(request: Request) -> None:
    """The templates leave scans, and the stages of their steps, to the end. Each step is then a graph."""
    if request.target.kind == "cuda":
        from tedsl.schedules.templates.cuda import schedule_for_cuda as template
        from tedsl.schedules.templates.cuda.recurrences import schedule_scan
    else:
        from tedsl.schedules.templates.cpu import schedule_for_cpu as template
        from tedsl.schedules.templates.cpu.recurrences import schedule_scan

    template(request)
    for stage in request.schedule.stages:
        if isinstance(stage.op, ScanOp) and not stage._scan and not request.is_custom(stage):
            schedule_scan(stage, request, _schedule_graph)


def _allowed_rewrites(rewrites: Any) -> frozenset[str]:
    if rewrites is False:
        return frozenset()
    from tedsl.rewrite import REWRITES

    if rewrites is True:
        return frozenset(REWRITES)
    if not isinstance(rewrites, list | tuple | set | frozenset) or not all(
        name in REWRITES for name in rewrites
    ):
        raise ScheduleError(
            located(f"rewrites= takes True, False or some of {list(REWRITES)}, not {rewrites!r}")
        )
    stabilising = ("stabilise", "tiny_logarithms") if "log_sum_exp" in rewrites else ()
    return frozenset((*rewrites, *stabilising))
