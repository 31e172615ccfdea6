"""Where requests are carried out: on this machine, or on a Dask cluster."""

from __future__ import annotations

from typing import Any, Protocol

from tedsl.errors import DTypeError
from tedsl.target import Target
from tedsl.tuning.messages import Job, Machine, Reply, Request, this_machine
from tedsl.tuning.supervisor import Supervisor


class Executor(Protocol):
    machine: Machine

    def open(self, job: Job) -> None: ...

    def capacity(self) -> int:
        """Return how many requests are worth having under way."""

    def start(self, request: Request) -> None: ...

    def finish(self) -> tuple[Request, Reply]:
        """Wait for any one of the requests that were started."""

    def close(self) -> None: ...


class LocalExecutor:
    """One worker, since a kernel uses all the cores."""

    def __init__(self, target: str | Target) -> None:
        self.machine = this_machine(target)
        self._supervisor: Supervisor | None = None
        self._waiting: list[Request] = []

    def open(self, job: Job) -> None:
        self._supervisor = Supervisor(job)

    def capacity(self) -> int:
        return 1

    def start(self, request: Request) -> None:
        self._waiting.append(request)

    def finish(self) -> tuple[Request, Reply]:
        assert self._supervisor
        request = self._waiting.pop(0)
        return request, self._supervisor.evaluate(request)

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()


def make_executor(executor: Any, target: str | Target) -> Executor:
    if executor is None:
        return LocalExecutor(target)
    if not isinstance(executor, str) and not all(hasattr(executor, name) for name in ("nthreads", "submit")):
        raise DTypeError(
            f"executor takes a Dask client or its scheduler's address, not {type(executor).__name__}; "
            "for a cluster object, pass its get_client()"
        )
    from tedsl.tuning.cluster import DaskExecutor

    return DaskExecutor(executor, target)
