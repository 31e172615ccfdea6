"""The page's two charts, as SVG: the roofline, and the tuning history."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from tedsl.report.history import Trial
from tedsl.report.markup import Markup, tag
from tedsl.report.roofline import Measurement
from tedsl.text import format_amount, format_seconds

_WIDTH, _HEIGHT = 460, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 74.0, 448.0, 12.0, 176.0

Scale = Callable[[float], float]


def _scale(low: float, high: float, start: float, end: float, warp: Scale = math.log) -> Scale:
    return lambda value: start + (end - start) * (warp(value) - warp(low)) / (warp(high) - warp(low))


def _decades(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    return [10.0**power for power in range(first, max(math.ceil(math.log10(high)), first + 1) + 1)]


def _chart(
    label: str, across: Sequence[tuple[float, str]], up: Sequence[tuple[float, str]], *content: object
) -> Markup:
    return tag(
        "svg.chart",
        [tag("line.grid", x1=x, x2=x, y1=_TOP, y2=_BOTTOM) for x, _ in across],
        [tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y) for y, _ in up],
        [tag("text.tick", text, x=x, y=_BOTTOM + 14, text_anchor="middle") for x, text in across],
        [tag("text.tick", text, x=_LEFT - 6, y=y + 3, text_anchor="end") for y, text in up],
        tag("text.tick", label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"),
        content,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=label,
    )


def _points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def roofline_chart(measured: Measurement) -> Markup | None:
    """Return None for a kernel with no arithmetic or no bytes, which has no place on logarithmic axes."""
    work, peak = measured.work, measured.peak_flops
    if not (work.flops and work.bytes and peak):
        return None
    bandwidth = work.bytes / measured.floor_seconds
    intensity, reached, ridge = work.flops / work.bytes, work.flops / measured.seconds, peak / bandwidth
    across = _decades(min(intensity, ridge) / 3, max(intensity, ridge) * 3)
    up = _decades(min(reached / 1.5, bandwidth * across[0]), max(peak, reached) * 1.5)
    x, y = _scale(across[0], across[-1], _LEFT, _RIGHT), _scale(up[0], up[-1], _BOTTOM, _TOP)
    roof = [(_LEFT, y(bandwidth * across[0])), (x(ridge), y(peak)), (_RIGHT, y(peak))]
    slope = math.degrees(math.atan2(roof[1][1] - roof[0][1], roof[1][0] - roof[0][0]))
    here = x(intensity), y(reached)
    return _chart(
        "operations per byte",
        [(x(value), f"{value:g}") for value in across],
        [(y(value), format_amount(value, "flop/s").replace(".00", "").replace(".0", "")) for value in up],
        tag("polygon.under", points=_points([*roof, (_RIGHT, _BOTTOM), (_LEFT, _BOTTOM)])),
        tag("polyline.roof", points=_points(roof)),
        tag(
            "text.note",
            f"multiply-adds {format_amount(peak, 'flop/s')}",
            x=_RIGHT - 4,
            y=y(peak) - 6,
            text_anchor="end",
        ),
        tag(
            "text.note",
            f"memory {format_amount(bandwidth, 'B/s')}",
            x=8,
            y=-6,
            transform=f"translate({_points(roof[:1])}) rotate({slope:.1f})",
        ),
        tag("circle.here", cx=here[0], cy=here[1], r=5),
        tag(
            "text.label",
            f"this kernel, {format_amount(reached, 'flop/s')}",
            x=here[0] + (10 if here[0] < 300 else -10),
            y=here[1] + 14,
            text_anchor="start" if here[0] < 300 else "end",
        ),
    )


def history_chart(trials: Sequence[Trial]) -> Markup | None:
    """A dot for each trial, a cross for one that failed, and the best time so far as a line."""
    timed = [(number, trial.seconds) for number, trial in enumerate(trials, 1) if trial.seconds]
    if not timed:
        return None
    low, high = min(seconds for _, seconds in timed) / 1.15, max(seconds for _, seconds in timed) * 1.15
    x, y = _scale(0, len(trials) + 1, _LEFT, _RIGHT, float), _scale(low, high, _BOTTOM, _TOP)
    best = list(
        zip(
            (number for number, _ in timed),
            itertools.accumulate((each for _, each in timed), min),
            strict=True,
        )
    )
    ends = [*(number for number, _ in best[1:]), len(trials) + 1]
    steps = [
        (x(at), y(seconds)) for (start, seconds), end in zip(best, ends, strict=True) for at in (start, end)
    ]
    marks = []
    for number, trial in enumerate(trials, 1):
        choices = ", ".join(f"{name}={value}" for name, value in trial.choices.items()) or "the default"
        title = tag("title", f"{format_seconds(trial.seconds) if trial.seconds else trial.status}: {choices}")
        if trial.seconds:
            marks.append(tag("circle.trial", title, cx=x(number), cy=y(trial.seconds), r=3))
        else:
            marks.append(
                tag(
                    "text.failed",
                    "\N{MULTIPLICATION SIGN}",
                    title,
                    x=x(number),
                    y=_TOP + 8,
                    text_anchor="middle",
                )
            )
    return _chart(
        "trial",
        [(x(number), str(number)) for number in range(1, len(trials) + 1, len(trials) // 8 + 1)],
        [(y(value), format_seconds(value)) for value in (low * (high / low) ** (k / 3) for k in range(4))],
        tag("polyline.roof", points=_points(steps)),
        marks,
    )
