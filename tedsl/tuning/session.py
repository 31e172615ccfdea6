"""One run of the tuner: resume, search until the budget is spent, hold the finals, record the winner."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tedsl.errors import TargetError
from tedsl.runtime.cache import make_key
from tedsl.runtime.records.hardware import hardware_name
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Key, Record, Trial, Winner
from tedsl.text import printable
from tedsl.tuning import finals
from tedsl.tuning.executors import Executor
from tedsl.tuning.memory import page_offset
from tedsl.tuning.messages import Candidate, Failure, Job, Outcome, Reply, Request
from tedsl.tuning.progress import Progress
from tedsl.tuning.search import Point, Search, visit
from tedsl.tuning.space import Space

_ROUNDS, _ROUND_SECONDS = 5, 0.003
_HOPELESS = 1.5
"""A candidate this many times slower than the best is neither timed in full nor a finalist."""
_SHARE_OF_FINALS = 0.2
_SHORTEST_LIMIT, _LIMIT_OVER_DEFAULT = 5.0, 10
_MOST_CRASHES_IN_A_ROW = 10
_ATTEMPTS = 3


class Budget(NamedTuple):
    trials: float
    """In all, those on record included. Either may be infinite."""
    seconds: float
    timeout: float | None
    start: float

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start


class Session:
    def __init__(
        self,
        space: Space,
        executor: Executor,
        store: Store,
        budget: Budget,
        progress: Progress,
        seed: int | None,
    ) -> None:
        machine = executor.machine
        self.key = Key(space.computation, hardware_name(machine.target), machine.processor, machine.threads)
        self._space, self._executor, self._store = space, executor, store
        self._budget, self._progress = budget, progress
        self._search = Search(space, seed)
        self.trials: dict[str, Trial] = {}
        """By schedule, in the order in which they finished."""
        self.measured = 0
        """How many of them this run added."""
        self._last_read = self._crashes = self._read = 0
        self._under_way: dict[str, Point] = {}
        self._limit = budget.timeout or math.inf
        self._build_seconds = 0.0
        self._default = visit(space, {})
        if self._default.error:
            raise self._default.error

    def run(self, inputs: list[Any], fresh: bool = False) -> Winner:
        machine = self._executor.machine
        offsets = [0 if isinstance(each, float) else page_offset(each) for each in inputs]
        job = Job(self._space.name, machine.target, machine.threads, inputs, offsets, self._default.candidate)
        self._executor.open(job)
        found = None
        if not fresh:
            found = dict(self._store.winners(self.key.computation, self.key.hardware)).get(self.key)
            self._catch_up()
        self._read = 0
        if found and found.among == self._among() and len(self.trials) >= self._budget.trials:
            return found
        self._try_default(fresh)
        holder = visit(self._space, found.choices) if found else self._default
        if not holder.error and self._has_trials() and self._search.take(holder):
            self._start(holder)
        self._explore()
        winner = found if found and found.among == self._among() else self._hold_finals(holder)
        self._save(winner=winner)
        return winner

    def _catch_up(self) -> None:
        """Take in what is on record, from an earlier run or from another tuner.

        A trial counts only while its choices still give its schedule: the template may have been edited.
        """
        for number, trial in self._store.trials(self.key, self._last_read):
            self._last_read, self._read = number, self._read + 1
            if trial.schedule not in self.trials and trial.schedule not in self._under_way:
                point = visit(self._space, trial.choices)
                if point.schedule == trial.schedule:
                    self._note(point, trial)

    def _try_default(self, fresh: bool) -> None:
        """Even on resuming: it shows that the arrays are valid, and how long a step should take."""
        self._progress.stage("timing the default")
        reply = self._ask([self._default.candidate], _ROUNDS, _ROUND_SECONDS)
        if isinstance(failure := reply.outcomes[0], Failure):
            raise _error_of_default(failure)
        if fresh:  # Only now, so that a call with bad arrays forgets nothing.
            self._store.forget([self.key])
        self._build_seconds = reply.longest_step
        self._limit = self._budget.timeout or max(_SHORTEST_LIMIT, _LIMIT_OVER_DEFAULT * reply.longest_step)
        if self._default.schedule not in self.trials:
            self._record(self._default, reply.outcomes[0])

    def _explore(self) -> None:
        self._progress.stage("searching")
        while True:
            while len(self._under_way) < self._executor.capacity() and self._has_time():
                self._catch_up()
                self._search.has_company = self._read > self.measured
                if not self._has_trials() or (point := self._search.propose(self._has_time)) is None:
                    break
                self._start(point)
            if not self._under_way:
                return
            request, reply = self._executor.finish()
            self._record(self._under_way.pop(request.candidates[0].schedule), reply.outcomes[0])

    def _start(self, point: Point) -> None:
        if point.error:
            self._record(point, Failure("failed", f"{type(point.error).__name__}: {point.error}"))
        else:
            self._under_way[point.schedule] = point
            give_up = _HOPELESS * self._fastest
            self._executor.start(Request((point.candidate,), _ROUNDS, _ROUND_SECONDS, self._limit, give_up))

    def _has_trials(self) -> bool:
        return len(self.trials) + len(self._under_way) < self._budget.trials

    def _has_time(self) -> bool:
        reserved = self._format.cost(self._build_seconds, self._default_seconds)
        return self._budget.elapsed + reserved < self._budget.seconds

    @property
    def _format(self) -> finals.Format:
        """With only a count of trials for a budget, the finals get a share of what the search took."""
        whole = (
            self._budget.seconds if math.isfinite(self._budget.seconds) else max(2 * self._budget.elapsed, 5)
        )
        return finals.fitting_format(_SHARE_OF_FINALS * whole, self._build_seconds, self._default_seconds)

    @property
    def _default_seconds(self) -> float:
        return self.trials[self._default.schedule].seconds or self._fastest

    @property
    def _fastest(self) -> float:
        return min((trial.seconds for trial in self.trials.values() if trial.seconds), default=math.inf)

    def _record(self, point: Point, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            detail = printable(" ".join(outcome.detail.partition("\n\n")[0].split()))[:500]
            trial = Trial(point.schedule, point.choices, outcome.status, None, detail)
        else:
            # Whatever else the machine does can only add time.
            trial = Trial(point.schedule, point.choices, "ok", min(outcome))
        self._save(trial)
        self.measured += 1
        self._note(point, trial)
        self._crashes = self._crashes + 1 if trial.status == "crashed" else 0
        if self._crashes == _MOST_CRASHES_IN_A_ROW:
            raise TargetError(
                f"{self._crashes} candidates in a row crashed, so the machine may be short of memory; "
                f"for the last, {trial.detail}"
            )

    def _note(self, point: Point, trial: Trial) -> None:
        self.trials[trial.schedule] = trial
        self._search.tell(point, trial)
        default = self.trials.get(self._default.schedule)
        self._progress.update(len(self.trials), self._fastest, default.seconds if default else None)

    def _save(self, *trials: Trial, winner: Winner | None = None) -> None:
        self._store.add([Record(self.key, printable(self._space.name), self._space.shapes, winner, trials)])

    def _among(self) -> str:
        return make_key(self._default.schedule, *sorted(self.trials))

    def _hold_finals(self, holder: Point) -> Winner:
        """``holder``, the last winner, takes part however its trial went."""
        self._progress.stage("finals")
        self._catch_up()
        form, cut = self._format, _HOPELESS * self._fastest
        times = {name: trial.seconds or math.inf for name, trial in self.trials.items()}
        ranked = [name for name in sorted(times, key=times.__getitem__) if name != self._default.schedule]
        points = [
            visit(self._space, self.trials[name].choices)
            for name in ranked[: form.finalists]
            if times[name] < cut
        ]
        field = {
            point.candidate: point
            for point in {each.schedule: each for each in (*points, holder)}.values()
            if point.schedule != self._default.schedule and not point.error
        }

        def measure(candidates: Sequence[Candidate], rounds: int) -> list[Outcome]:
            return self._ask(candidates, rounds, finals.ROUND_SECONDS).outcomes

        verdict = finals.run_finals(self._default.candidate, list(field), form, measure)
        if isinstance(verdict, Failure):
            raise _error_of_default(verdict)
        choices = field[verdict.winner].choices if verdict.winner else {}
        return Winner(choices, verdict.seconds, verdict.default_seconds, self._among(), time.time())

    def _ask(self, candidates: Sequence[Candidate], rounds: int, seconds: float) -> Reply:
        """Time the default or the finalists. Too much hangs on them to trust one crash: it may be a kill."""
        for _ in range(_ATTEMPTS):
            self._executor.start(Request(tuple(candidates), rounds, seconds, self._limit))
            _, reply = self._executor.finish()
            if not any(isinstance(each, Failure) and each.status == "crashed" for each in reply.outcomes):
                break
        return reply


def _error_of_default(failure: Failure) -> Exception:
    if failure.status == "timeout":
        return TargetError(f"the default schedule cannot be timed: {failure.detail}; give a longer timeout")
    if failure.error is TargetError:
        return TargetError(f"the default schedule cannot be timed: {failure.detail}")
    return failure.error(failure.detail)
