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
    memory_budget: int | None = None,
) -> Schedule:
    """Return a schedule for any graph.

    ``rewrites`` allows all algebraic rewrites, none, or those named. A ``Choices`` object learns which
    knobs there are. ``donated`` inputs may be overwritten by an output.
    """
    from tedsl.schedules.schedule import create_schedule
    from tedsl.schedules.templates.request import Request
    from tedsl.schedules.templates.steps import StepMismatch

    picks = choices if isinstance(choices, Choices) else Choices(choices)
    allowed = _allowed_rewrites(rewrites)

    def start() -> Schedule:
        from tedsl.rewrite import DEFAULT_REWRITES

        schedule = create_schedule(list(outputs))
        lone = "" if target.kind == "cuda" else "lone_"
        scans = (f"split_{lone}unit_scans", f"split_{lone}scans")
        for name in filter(allowed.__contains__, (*DEFAULT_REWRITES, *scans)):
            schedule.rewrite(name)
        return schedule

    while True:
        request = Request(start(), target, picks, allowed, tuple(donated), memory_budget, start)
        try:
            schedule = _schedule_graph(request)
            break
        except StepMismatch as mismatch:
            picks.values[mismatch.knob] = False
    for stage in schedule.stages:
        if request.is_custom(stage):
            TEMPLATES[stage.origin_op.tag, target.kind](schedule, stage.output(), target)
    return schedule


def _schedule_graph(request: Request) -> Schedule:
    """The templates leave scans, and the stages of their steps, to the end. Each step is then a graph."""
    if request.target.kind == "cuda":
        from tedsl.schedules.templates.cuda import schedule_for_cuda as template
        from tedsl.schedules.templates.cuda.recurrences import schedule_scan
    else:
        from tedsl.schedules.templates.cpu import schedule_for_cpu as template
        from tedsl.schedules.templates.cpu.recurrences import schedule_scan

    request = request._replace(schedule=template(request))
    for stage in request.schedule.stages:
        if isinstance(stage.op, ScanOp) and not stage._scan and not request.is_custom(stage):
            schedule_scan(stage, request, _schedule_graph)
    return request.schedule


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
