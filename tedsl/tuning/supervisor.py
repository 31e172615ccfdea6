"""Carry out requests in a worker process, under time limits. A crash or a hang costs one candidate."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

from tedsl.tuning.benchmark_lock import turn
from tedsl.tuning.messages import Failure, Job, Outcome, Reply, Request

_TICK = 0.1
_START_LIMIT = 120.0


class _Process:
    """Started afresh, never forked: the tuner may hold threads, a GPU context and locks."""

    def __init__(self) -> None:
        self._connection, other_end = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed in `stop`)
        paths = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        with other_end:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "tedsl.tuning.worker",
                    str(other_end.fileno()),
                    str(os.getpid()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[other_end.fileno()],
                # NumPy's own threads spin for a while after they start.
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the tuner.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, limit: float, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            # Ticks are counted, not the clock, so that time spent suspended is held against no candidate.
            waited = 0.0
            while not self._connection.poll(_TICK):
                waited += _TICK
                if waited >= limit:
                    self.stop()
                    step = "compile" if method == "build" else "start" if method == "open" else "run"
                    return Failure("timeout", f"it took more than {limit:.3g} s to {step}")
            return self._connection.recv()
        except (EOFError, OSError):
            return Failure("crashed", self._last_words())

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        self.kill()
        self._connection.close()
        self._log.close()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode or 0
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, 0))
        said = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.stop()
        ending = (
            f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )
        return ": ".join([f"the worker {ending}", *said])


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._busy = threading.Lock()
        self._closed = False
        self._process: _Process | None = None
        self._checked: set[str] = set()
        self._longest_step = 0.0

    def evaluate(self, request: Request) -> Reply:
        with self._busy:
            try:
                return self._evaluate(request)
            except BaseException:
                self._stop()
                raise

    def close(self) -> None:
        """End the worker. Another thread may be in ``evaluate``."""
        self._closed = True
        if process := self._process:
            process.kill()
        with self._busy:
            self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def _evaluate(self, request: Request) -> Reply:
        failures: dict[int, Failure] = {}
        self._longest_step = 0.0
        while True:
            running = [place for place in range(len(request.candidates)) if place not in failures]
            times: dict[int, list[float]] = {place: [] for place in running}
            if running and (failure := self._start(request.limit)):
                failures |= dict.fromkeys(running, failure)
            elif running and (culprit := self._attempt(request, times)):
                failures[culprit[0]] = culprit[1]
                continue
            outcomes: list[Outcome] = [failures.get(at) or times[at] for at in range(len(request.candidates))]
            return Reply(outcomes, self._longest_step)

    def _start(self, limit: float) -> Failure | None:
        """Make sure of a worker that has the default's results. One that died while idle costs nothing."""
        if self._process and self._process.is_alive:
            return None
        self._stop()
        if self._closed:
            return Failure("crashed", "the tuner has stopped")
        default = self._job.default
        with turn(alone=False):
            self._process, self._checked = _Process(), {default.schedule}
            failure: Failure | None = (
                self._process.ask(_START_LIMIT, "open", self._job)
                or self._ask(max(limit, _START_LIMIT), "build", default)
                or self._ask(limit, "check", default.schedule)
            )
        if failure:
            self._stop()
        return failure

    def _attempt(self, request: Request, times: dict[int, list[float]]) -> tuple[int, Failure] | None:
        """Fill in ``times``, or return the first candidate to fail."""
        names = {place: request.candidates[place].schedule for place in times}
        with turn(alone=False):
            for place, name in names.items():
                failure = self._ask(request.limit, "build", request.candidates[place])
                if not failure and name not in self._checked:
                    failure = self._ask(request.limit, "check", name)
                    # A kernel that went wrong may have damaged its inputs, or the GPU's context.
                    if failure and (failure.status != "wrong" or self._job.target.kind == "cuda"):
                        self._stop()
                if failure:
                    return place, failure
                self._checked.add(name)
        order = list(names)
        with turn(alone=True):
            for _ in range(request.rounds):
                for place in order:
                    if len(times[place]) < 2 or min(times[place]) < request.give_up:
                        answer = self._ask(request.limit, "time", names[place], request.seconds)
                        if isinstance(answer, Failure):
                            self._stop()
                            return place, answer
                        times[place].append(answer)
                order = [*order[1:], order[0]]  # No candidate always goes first.
        return None

    def _ask(self, limit: float, method: str, *arguments: Any) -> Any:
        assert self._process
        start = time.perf_counter()
        answer = self._process.ask(limit, method, *arguments)
        self._longest_step = max(self._longest_step, time.perf_counter() - start)
        return answer
