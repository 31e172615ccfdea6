"""Times, machines and a plot of the trials, as plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tedsl.text import format_seconds

_PLOT_WIDTH, _PLOT_HEIGHT = 64, 10


def duration(seconds: float) -> str:
    return format_seconds(seconds, micro="u")


def machine_name(processor: str, threads: int) -> str:
    """A GPU has no count of threads."""
    return f"{processor}, {threads} thread{'s' * (threads > 1)}" if threads else processor


def chart(times: Sequence[float | None]) -> str:
    """Plot each trial's time on a log scale: ``*`` for a new best, and ``x`` on top for a failure."""
    logs = [math.log(each) for each in times if each]
    if len(times) < 2 or not logs:
        return ""
    low, span = min(logs), max(max(logs) - min(logs), 0.01)
    width = min(_PLOT_WIDTH, 4 * (len(times) - 1) + 1)
    grid = [[" "] * width for _ in range(_PLOT_HEIGHT)]
    best = math.inf
    for number, seconds in enumerate(times):
        height = (math.log(seconds) - low) / span if seconds else 1.0
        row, column = grid[round(height * (_PLOT_HEIGHT - 1))], number * (width - 1) // (len(times) - 1)
        if row[column] != "*":
            row[column] = "x" if not seconds else "*" if seconds < best else "."
        best = min(best, seconds or math.inf)
    labels = {0: duration(math.exp(low)), _PLOT_HEIGHT - 1: duration(math.exp(low + span))}
    lines = [f"{labels.get(level, ''):>8} |{''.join(row)}".rstrip() for level, row in enumerate(grid)][::-1]
    key = f"trials 1 to {len(times)}; * best so far" + (", x failed" if None in times else "")
    return "\n".join([*lines, f"{'':8} +{'-' * width}", f"{'':10}{key}"])
