"""What passes between the tuner and the machines that measure for it."""

from __future__ import annotations

from typing import Any, NamedTuple

from tedsl._version import VERSION
from tedsl.driver.targets import resolve_target
from tedsl.errors import TargetError, TedslError
from tedsl.runtime.cpu.threads import get_num_threads
from tedsl.runtime.records.hardware import processor_name
from tedsl.target import Target
from tedsl.target.host import why_not_runnable
from tedsl.tuning.text import machine_name


class Machine(NamedTuple):
    """Times are comparable only between machines for which all of this is equal."""

    target: Target
    processor: str
    threads: int
    version: str

    def __str__(self) -> str:
        return machine_name(self.processor, self.threads)


def this_machine(target: str | Target) -> Machine:
    """Describe the machine that this runs on, or say why it cannot time kernels for ``target``."""
    resolved = resolve_target(target)
    if resolved.kind != "cuda":
        if reason := why_not_runnable(resolved):
            raise TargetError(f"cannot time a kernel for {str(resolved)!r} here: {reason}")
        return Machine(resolved, processor_name(resolved), get_num_threads(), VERSION)
    if resolved.emulate or not (name := processor_name(resolved)):
        cause = (
            "times in the emulator say nothing of a GPU's" if resolved.emulate else "this machine has none"
        )
        raise TargetError(
            f'CUDA kernels are tuned only on a GPU, and {cause}; tune for "cuda" on a machine with one, '
            "or on a Dask cluster of such machines, and import the records"
        )
    return Machine(resolved, name, 0, VERSION)


class Candidate(NamedTuple):
    schedule: str
    """Its digest."""
    plans: bytes


class Job(NamedTuple):
    """What stays the same for all candidates."""

    name: str
    target: Target
    threads: int
    inputs: list[Any]
    """NumPy arrays and floats."""
    offsets: list[int]
    """Where in a page each array starts."""
    default: Candidate


class Request(NamedTuple):
    """Build and check each of ``candidates``, and then time them in turns."""

    candidates: tuple[Candidate, ...]
    rounds: int
    seconds: float
    """For one candidate in one round."""
    limit: float
    """The seconds that one step, a build, a check or a round, may take for one candidate."""
    give_up: float = float("inf")
    """A candidate that is slower than this in its first two rounds gets no more."""


class Failure(NamedTuple):
    status: str
    detail: str
    error: type[TedslError] = TargetError
    """What to raise, if it is the default schedule that failed."""


Outcome = list[float] | Failure
"""For one candidate of a request: the time of a call in each round, or why there are none."""


class Reply(NamedTuple):
    outcomes: list[Outcome]
    longest_step: float = 0.0
    """In seconds, and without the waits for other tuners."""
