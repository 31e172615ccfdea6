"""The progress bar, on standard error or in a notebook."""

from __future__ import annotations

import math
import sys
import time
from typing import Any, Self

from tedsl.text import printable
from tedsl.tuning.text import duration


class Progress:
    """It is drawn only between measurements: a thread to refresh it would disturb them."""

    def __init__(self, name: str, trials: float, seconds: float, shown: bool | None) -> None:
        """``shown=None`` shows it where someone is watching."""
        self._name, self._trials, self._seconds = printable(name), trials, seconds
        self._start = time.monotonic()
        self._drawn = -math.inf
        self._stage, self._count, self._best = "starting", 0, ""
        self._bar: Any = None
        if shown is None:
            shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        if shown:
            from rich.console import Console
            from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
            from rich.progress import Progress as Bar

            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=16),
                TimeElapsedColumn(),
                TextColumn("{task.fields[state]}", markup=False),
            )
            self._bar = Bar(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
            self._task = self._bar.add_task(self._name, total=1.0, state=self._stage)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.stage("stopped" if kind else "done")
        if self._bar:
            self._bar.stop()

    def stage(self, name: str) -> None:
        self._stage = name
        self._draw()

    def update(self, count: int, best: float, default: float | None) -> None:
        self._count = count
        if default and math.isfinite(best):
            self._best = f", best {duration(best)} ({default / best:.2f}x)"
        if time.monotonic() > self._drawn + 0.1:
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        if self._bar:
            spent = max(self._count / self._trials, (self._drawn - self._start) / self._seconds)
            state = f"{self._stage}: {self._count} trials{self._best}"
            completed = 1.0 if self._stage == "done" else min(spent, 0.99)
            self._bar.update(self._task, completed=completed, state=state, refresh=True)
