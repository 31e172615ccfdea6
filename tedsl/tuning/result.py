"""What ``tune`` returns."""

from __future__ import annotations

import base64
import collections
import html
import io
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tedsl.errors import ShapeError, TargetError, install_line
from tedsl.files import save
from tedsl.ir.cached import cached_property
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.records.values import Trial, Winner
from tedsl.text import columns, printable
from tedsl.tuning.messages import Machine
from tedsl.tuning.search import visit
from tedsl.tuning.space import Space
from tedsl.tuning.text import chart, duration

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule


class Tuning:
    """The outcome of a search. Printed, it gives a table of the trials, the winning schedule and a plot."""

    def __init__(
        self, space: Space, machine: Machine, winner: Winner, trials: Sequence[Trial], measured: int
    ) -> None:
        self._space, self._machine = space, machine
        self._default, self._winner = visit(space, {}), visit(space, winner.choices)
        self.choices: dict[str, Any] = self._winner.choices
        """The value of every knob in the winning schedule."""
        self.seconds: float = winner.seconds
        """The time of one call with the winning schedule, in the finals."""
        self.default_seconds: float = winner.default_seconds
        self.trials: list[Trial] = sorted(trials, key=lambda trial: trial.schedule != self._default.schedule)
        """In the order in which they were tried, the default first."""
        self.resumed: int = len(trials) - measured
        """How many of the trials were on record already, or came from another tuner."""

    @property
    def speedup(self) -> float:
        """Exactly 1 if no candidate clearly beat the default."""
        return self.default_seconds / self.seconds

    @cached_property
    def kernel(self) -> Kernel:
        """The winner. It takes the arrays and floats among the arguments, and returns the tensors."""
        return self._space.build(self.choices)

    @property
    def schedule(self) -> Schedule:
        return self._winner.plans[0].schedule()

    @property
    def source(self) -> str:
        """Python that makes the winning schedule ``s`` from ``outputs``."""
        return str(self._winner.plans[0].trace)

    def summary(self) -> str:
        """Return two lines: what was tuned and where, and how the finals came out."""
        resumed = f", {self.resumed} of them from the records" if self.resumed else ""
        subject = f"{printable(self._space.name)} {self._space.shapes}"
        return f"{subject} on {self._machine}\n{self._verdict()}{resumed}"

    def table(self, rows: int = 8) -> str:
        """Return the fastest trials and the default as timed in the search, and each kind of failure."""
        default = self.trials[0].seconds or self.default_seconds
        timed = sorted((trial.seconds, number) for number, trial in enumerate(self.trials) if trial.seconds)
        marks = {self._default.schedule: "default", self._winner.schedule: "winner"}
        lines = [["trial", "in search", "speed-up", "", "knobs changed"]]
        for rank, (seconds, number) in enumerate(timed):
            trial = self.trials[number]
            if rank < rows or trial.schedule in marks:
                figures = str(number + 1), duration(seconds), f"{default / seconds:.2f}x"
                lines.append(
                    [*figures, marks.get(trial.schedule, ""), self._changes(trial) or "(the default)"]
                )
        failures = collections.defaultdict(list)
        for number, trial in enumerate(self.trials, 1):
            if not trial.seconds:
                failures[trial.status].append(f"trial {number} ({self._changes(trial)}): {trial.detail}")
        notes = [f"{len(each)} {status}, such as {each[0]}" for status, each in failures.items()]
        return "\n".join([columns(lines, ">>><<"), *notes])

    def text_plot(self) -> str:
        """Return the plot for a terminal, which is empty for a single trial."""
        return chart([trial.seconds for trial in self.trials])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a Matplotlib figure of the trials' times, and save it to ``path`` if that is given."""
        if path is not None:
            check_plot_path(path)
        figure = _figure_class()(figsize=(7, 3.5), layout="constrained")
        axes = figure.subplots()
        timed = [(number, trial.seconds) for number, trial in enumerate(self.trials, 1) if trial.seconds]
        numbers, times = [number for number, _ in timed], [seconds for _, seconds in timed]
        axes.plot(numbers, times, ".", color="#8a94a0", label="trial")
        axes.step(numbers, list(itertools.accumulate(times, min)), where="post", label="best so far")
        for number, trial in enumerate(self.trials, 1):
            if trial.schedule == self._default.schedule:
                axes.axhline(trial.seconds, color="#444444", linestyle="--", linewidth=1, label="default")
            if trial.schedule == self._winner.schedule and trial.seconds:
                axes.plot(number, trial.seconds, "*", color="#2a9d55", markersize=12, label="winner")
        if failed := [number for number, trial in enumerate(self.trials, 1) if not trial.seconds]:
            top = axes.get_xaxis_transform()
            axes.plot(failed, [0.97] * len(failed), "x", color="#c0392b", transform=top, label="failed")
        axes.set(xlabel="trial", ylabel="time of a call", yscale="log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.yaxis.set_major_formatter(lambda value, _: duration(value))
        is_narrow = max(times, default=1) < 20 * min(times, default=1)
        axes.yaxis.set_minor_formatter(lambda value, _: duration(value) if is_narrow else "")
        axes.set_title(f"{printable(self._space.name)} {self._space.shapes}", fontsize=10, parse_math=False)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
        if path is not None:
            figure.savefig(image := io.BytesIO(), format=os.path.splitext(path)[1][1:], dpi=150)
            save(path, image.getvalue())
        return figure

    def __repr__(self) -> str:
        return f"<Tuning of {printable(self._space.name)}: {self._verdict()}>"

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.summary(), self.table(), self.source, self.text_plot())))

    def _repr_html_(self) -> str:
        parts = [f"<pre>{html.escape(each)}</pre>" for each in (self.summary(), self.table(), self.source)]
        try:
            self.plot().savefig(image := io.BytesIO(), format="png", dpi=100)
        except TargetError:
            return "".join(parts)
        data = base64.b64encode(image.getvalue()).decode()
        return f'{"".join(parts)}<img alt="The time of each trial" src="data:image/png;base64,{data}">'

    def _verdict(self) -> str:
        count = f"after {len(self.trials)} trial{'s' * (len(self.trials) > 1)}"
        if self.speedup == 1:
            return f"{duration(self.seconds)}, the default, which no candidate clearly beat, {count}"
        against = f"{self.speedup:.2f}x as fast as the default's {duration(self.default_seconds)}"
        return f"{duration(self.seconds)}, {against}, {count}"

    def _changes(self, trial: Trial) -> str:
        usual = self._default.choices
        changed = [
            (name, value) for name, value in trial.choices.items() if (name, value) not in usual.items()
        ]
        return printable(" ".join(f"{name}={value!r}" for name, value in changed))


def check_plot_path(path: str | os.PathLike[str]) -> None:
    """Refuse now what ``plot`` would refuse after the search."""
    formats = _figure_class()().canvas.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in formats:
        raise ShapeError(f"the name of a plot must end in .png, .svg or .pdf, not {os.fspath(path)!r}")
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise ShapeError(f"cannot write a plot to {os.fspath(path)!r}; name a file in a folder that exists")


def _figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise TargetError(f"a plot needs Matplotlib: {install_line('tune')}") from None
    return Figure
