"""Time calls on the device, without the time that Python takes to queue them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.runtime.cuda.launcher import Launcher
from tedsl.runtime.cuda.store import cached_cubin

_BATCH_SECONDS = 1e-3
"""Of the host's time. That is too short to fill the driver's queue, which takes about 1,000 launches."""
_GATE_CYCLES = 40_000_000
"""About 20 ms. The host cannot open the gate while a call, or the driver's full queue, waits for the GPU."""
_MOST_TIMEOUTS = 3

_GATE_LAUNCH = SizedLaunch("gate", (1, 1, 1), (1, 1, 1), (), 0, (1, 1, 1))
_GATE_SOURCE = """\
extern "C" __global__ void gate(const volatile long long* word, long long closed, long long cycles) {
  const long long start = clock64();
  while (*word == closed && clock64() - start < cycles) {}
}
"""


class _Gate(NamedTuple):
    """A kernel that holds up its stream until the host changes a word, or its time runs out."""

    function: Any
    word: np.ndarray
    address: int


@functools.cache
def _gate(launcher: Launcher) -> _Gate:
    function = launcher.load(cached_cubin(_GATE_SOURCE, launcher.arch), ["gate"])["gate"]
    word, address = launcher.allocate_mapped(1)
    word[0] = 0
    return _Gate(function, word, address)


class DeviceTimer:
    """Queues calls in batches behind a gate, so that the GPU runs each batch without a pause."""

    def __init__(self, launcher: Launcher, stream: Any, call: Callable[[], object]) -> None:
        self._launcher, self._stream, self._call = launcher, stream, call
        self._timeouts = 0
        """In a row. Several show that the call itself waits for the GPU, and then a gate only wastes time."""

    def __call__(self, calls: int) -> float:
        """Return the seconds that ``calls`` calls take.

        Where queuing them all would take longer than that, a sample stands for the rest.
        """
        began, made, seconds = time.perf_counter(), 0, 0.0
        with self._launcher.activate():
            while made < calls and (not made or time.perf_counter() - began < seconds * calls / made):
                count, elapsed = self._batch(calls - made)
                made, seconds = made + count, seconds + elapsed
            self._launcher.raise_reported()
        return seconds * calls / max(made, 1)

    def _batch(self, most: int) -> tuple[int, float]:
        """Make up to ``most`` calls, and return their number and their seconds."""
        launcher, stream, gate = self._launcher, self._stream, _gate(self._launcher)
        is_gated = self._timeouts < _MOST_TIMEOUTS
        try:
            if is_gated:
                slots = gate.address, int(gate.word[0]), _GATE_CYCLES
                launcher.launch(gate.function, _GATE_LAUNCH, slots, stream)
            start, deadline, count = launcher.record(stream), time.perf_counter() + _BATCH_SECONDS, 0
            while count < most and (not count or time.perf_counter() < deadline):
                self._call()
                count += 1
            end = launcher.record(stream)
            if is_gated:
                self._timeouts = self._timeouts + 1 if launcher.is_done(start) else 0
        finally:
            gate.word[0] += 1
        launcher.wait_for(end)
        return count, launcher.seconds_between(start, end)
