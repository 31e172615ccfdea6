"""Automatic schedules, written with the public primitives."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tedsl.errors import ScheduleError, located
from tedsl.schedules.templates.choices import Choices
from tedsl.schedules.templates.registry import TEMPLATES

if TYPE_CHECKING:
    from tedsl.lang.tensor import Tensor
    from tedsl.schedules.schedule import Schedule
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

    schedule = create_schedule(list(outputs))
    picks = choices if isinstance(choices, Choices) else Choices(choices)
    allowed = _allowed_rewrites(rewrites)
    request = Request(schedule, target, picks, allowed, tuple(donated))
    if allowed:
        from tedsl.rewrite import DEFAULT_REWRITES

        for name in DEFAULT_REWRITES:
            request.rewrite(name)
    if target.kind == "cuda":
        from tedsl.schedules.templates.cuda import schedule_for_cuda

        schedule_for_cuda(request)
    else:
        from tedsl.schedules.templates.cpu import schedule_for_cpu

        schedule_for_cpu(request)
    for stage in schedule.stages:
        if request.is_custom(stage):
            TEMPLATES[stage.origin_op.tag, target.kind](schedule, stage.output(), target)
    return schedule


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
