"""The process in which candidates are compiled and run. It may be killed at any moment.

It answers one request at a time: the name of a method of ``Stand``, and its arguments.
"""

from __future__ import annotations

import gc
import os
import statistics
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from tedsl.driver.kernels import compile_function
from tedsl.driver.verification import lower_verified
from tedsl.errors import ScheduleError, TedslError, VerificationError
from tedsl.ir.stmt import Function
from tedsl.runtime.cpu.threads import set_num_threads
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.loading import kernel_from
from tedsl.tuning.agreement import Reference, poisoned
from tedsl.tuning.memory import device_copy, host_copy, on_host
from tedsl.tuning.messages import Candidate, Failure, Job
from tedsl.tuning.space import Plan
from tedsl.tuning.transport import unpack

_MOST_KERNELS = 256
_WARM_UP = 1e-3
_LONG_CALL = 0.02
"""Seconds of a call beyond which cold caches and sleeping threads hardly show in it."""
_SHORTEST_BATCH = 2e-4


class Stand:
    """The example arrays, the default schedule's results, and the kernels built so far."""

    def __init__(self) -> None:
        self._kernels: dict[str, Kernel] = {}
        self._reference: Reference | None = None

    def open(self, job: Job) -> None:
        self._job, self._on_gpu = job, job.target.kind == "cuda"
        if not self._on_gpu:
            set_num_threads(job.threads)
        self._inputs = [self._placed(*each) for each in zip(job.inputs, job.offsets, strict=True)]

    def build(self, candidate: Candidate) -> None:
        kernel = self._kernels.pop(candidate.schedule, None)
        if kernel is None:
            kernel = kernel_from(compile_function(self._lowered(unpack(candidate.plans)), self._job.target))
        self._kernels[candidate.schedule] = kernel
        if len(self._kernels) > _MOST_KERNELS:
            del self._kernels[next(iter(self._kernels))]

    def check(self, schedule: str) -> Failure | None:
        """Compare a kernel's results with those of the first kernel checked, which is the default."""
        kernel = self._kernels[schedule]
        if self._reference is None:
            dtypes = [each.dtype for each in kernel.signature.parameters]
            self._reference = Reference(_results(kernel(*self._arguments(kernel))), dtypes)
            return None
        count = sum(each.role == "output" for each in kernel.signature.parameters)
        if count != len(self._reference.results):
            return Failure("wrong", "it has another number of results than the default schedule")
        outputs = [self._placed(poisoned(each)) for each in self._reference.results]
        difference = self._reference.difference(_results(kernel(*self._arguments(kernel), *outputs)))
        return Failure("wrong", difference) if difference else None

    def time(self, schedule: str, seconds: float) -> float:
        """Return the median time of a call, over about ``seconds``."""
        kernel = self._kernels[schedule]
        arguments = self._arguments(kernel)
        # On a CPU the kernel allocates its results, as it will under jit. On a GPU that is the array
        # library's part, and would time the driver.
        if self._on_gpu and self._reference and not _overwritten(kernel):
            arguments += map(self._placed, self._reference.results)
        timer = kernel._timer(arguments)
        gc.disable()
        try:
            if (call := timer(1)) > _LONG_CALL:
                return call
            calls, warm = 1, call
            while call * calls < _SHORTEST_BATCH or warm < _WARM_UP:
                calls = int(_SHORTEST_BATCH / max(call, 1e-8)) + 1
                call = max(timer(calls), 1e-9) / calls
                warm += call * calls
            batches = [timer(calls)]
            while sum(batches) < seconds and len(batches) < 1000:
                batches.append(timer(calls))
        finally:
            gc.enable()
        return max(statistics.median(batches) / calls, 1e-9)

    def _placed(self, value: Any, offset: int = 0) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return device_copy(value) if self._on_gpu else host_copy(value, offset)

    def _arguments(self, kernel: Kernel) -> list[Any]:
        arguments = list(self._inputs)
        for position in _overwritten(kernel):
            arguments[position] = self._placed(self._job.inputs[position], self._job.offsets[position])
        return arguments

    def _lowered(self, plans: list[Plan]) -> Function:
        plan, *others = plans
        try:
            return lower_verified(
                plan.schedule(), plan.args, self._job.target, self._job.name, plan.overwrites
            )
        except (ScheduleError, VerificationError):  # As in Program.build, the donation is declined.
            if not others:
                raise
        return self._lowered(others)


def _overwritten(kernel: Kernel) -> list[int]:
    return [each.overwrites for each in kernel.signature.parameters if each.overwrites is not None]


def _results(returned: Any) -> list[np.ndarray]:
    return [on_host(each) for each in (returned if isinstance(returned, tuple) else (returned,))]


def _failure(error: Exception) -> Failure:
    if isinstance(error, TedslError):
        status = "refused" if isinstance(error, ScheduleError | VerificationError) else "failed"
        return Failure(status, str(error), type(error))
    return Failure("failed", f"{type(error).__name__}: {error}")


def _die_with(parent: int) -> None:
    """A tuner that is killed cannot stop a candidate that hangs. Long kernels release the GIL."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def serve(connection: Connection, parent: int) -> None:
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    warnings.simplefilter("ignore")
    stand = Stand()
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            answer = getattr(stand, method)(*arguments)
        except Exception as error:
            answer = _failure(error)
        connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
