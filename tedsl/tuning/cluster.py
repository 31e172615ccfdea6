"""Carry out requests on the workers of a Dask cluster, one at a time on each.

A Dask worker only supervises: candidates run in a process of their own there too. So a Dask worker
that dies is not the candidate's fault, and its request goes to another.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
import time
from typing import Any, NamedTuple

from tedsl._version import VERSION
from tedsl.errors import TargetError, TedslError, install_line
from tedsl.target import Target
from tedsl.tuning.messages import Failure, Job, Machine, Reply, Request, this_machine
from tedsl.tuning.supervisor import Supervisor

_CONNECT_SECONDS = 10
_WORKERLESS_SECONDS = 60.0
_ABANDONED_SECONDS = 600.0
_TICK = 0.25
_MOST_LOSSES = 3

_supervisors: dict[str, Supervisor] = {}
"""In a Dask worker: one for each tuner that is using it."""
_expiries: dict[str, threading.Timer] = {}


def _open(tuner: str, job: Job) -> None:
    _close(tuner)
    _supervisors[tuner] = Supervisor(job)
    _expire_later(tuner)


def _evaluate(tuner: str, request: Request) -> Reply:
    _expiries[tuner].cancel()
    try:
        return _supervisors[tuner].evaluate(request)
    finally:
        if tuner in _supervisors:
            _expire_later(tuner)


def _expire_later(tuner: str) -> None:
    """A tuner that is killed cannot free its worker process and its arrays."""
    timer = _expiries[tuner] = threading.Timer(_ABANDONED_SECONDS, _close, [tuner])
    timer.daemon = True
    timer.start()


def _close(tuner: str) -> None:
    if timer := _expiries.pop(tuner, None):
        timer.cancel()
    if supervisor := _supervisors.pop(tuner, None):
        supervisor.close()


class _Running(NamedTuple):
    future: Any
    request: Request


class DaskExecutor:
    """Uses the workers of one kind: this machine's if there are any, and otherwise the most numerous."""

    def __init__(self, client: Any, target: str | Target) -> None:
        self._owns_client = isinstance(client, str)
        self._client = _connect(client) if self._owns_client else client
        self._target, self._name = target, f"tedsl-tune-{os.urandom(8).hex()}"
        self._workers: dict[str, Machine | str] = {}
        """By address: its machine, or why it cannot be used."""
        self._opened: set[str] = set()
        self._running: dict[str, _Running] = {}
        self._waiting: collections.deque[Request] = collections.deque()
        self._losses: collections.Counter[Request] = collections.Counter()
        try:
            self.machine = self._choose_machine()
        except BaseException:
            self.close()
            raise

    def open(self, job: Job) -> None:
        self._job = job

    def capacity(self) -> int:
        return max(len(self._usable()), 1)

    def start(self, request: Request) -> None:
        self._waiting.append(request)
        self._dispatch()

    def finish(self) -> tuple[Request, Reply]:
        from distributed import wait

        workerless = 0.0
        while True:
            for address, (future, request) in list(self._running.items()):
                if future.done() or address not in self._workers:
                    del self._running[address]
                    if reply := self._collect(address, future, request):
                        return request, reply
            self._dispatch()
            if self._running:
                workerless = 0.0
                # Dask raises for a cancelled future too. The next pass finds out which it was.
                with contextlib.suppress(Exception):
                    futures = [each.future for each in self._running.values()]
                    if wait(futures, _TICK, "FIRST_COMPLETED").done:
                        continue
            elif (workerless := workerless + _TICK) > _WORKERLESS_SECONDS:
                others = "".join(f" (one is left: {each})" for each in list(self._workers.values())[:1])
                raise TargetError(
                    f"the Dask cluster has had no usable worker with {self.machine} for a minute{others}; "
                    "the finished trials are recorded, so start one and tune again"
                )
            else:
                time.sleep(_TICK)
            self._survey()

    def close(self) -> None:
        # The cluster may be gone, and then there is nothing to tidy.
        with contextlib.suppress(Exception):
            self._client.cancel([each.future for each in self._running.values()])
            if present := self._opened & set(self._client.nthreads()):
                self._client.run(_close, self._name, workers=list(present), on_error="ignore")
        if self._owns_client:
            self._client.close()

    def _choose_machine(self) -> Machine:
        deadline = time.monotonic() + _WORKERLESS_SECONDS
        self._survey()
        while not self._workers and time.monotonic() < deadline:
            time.sleep(_TICK)
            self._survey()
        kinds = collections.Counter(each for each in self._workers.values() if isinstance(each, Machine))
        if not kinds:
            reason = next(iter(self._workers.values()), "it has no workers")
            raise TargetError(f"the Dask cluster cannot tune for {str(self._target)!r}: {reason}")
        here = None
        with contextlib.suppress(TargetError):
            here = this_machine(self._target)
        chosen = max(
            kinds, key=lambda kind: (here is not None and kind[:2] == here[:2], kinds[kind], str(kind))
        )
        if others := {str(each) for each in self._workers.values() if each != chosen}:
            logging.getLogger("tedsl").warning(
                "tuning on the %d of %d Dask workers that have %s; left idle: %s",
                *(kinds[chosen], len(self._workers), chosen, "; ".join(sorted(others))),
            )
        return chosen

    def _survey(self) -> None:
        """Drop the workers that have left, and ask those that are new what they are."""
        try:
            present = list(self._client.nthreads())
        except Exception as error:  # Dask has many errors for this, and a closed client raises Exception.
            raise TargetError(
                f"the Dask scheduler does not answer ({error}); the finished trials are recorded, so start "
                "it and tune again"
            ) from None
        self._workers = {address: self._workers[address] for address in present if address in self._workers}
        self._opened &= set(present)
        for address in present:
            if address not in self._workers:
                self._workers[address] = self._describe(address)

    def _describe(self, address: str) -> Machine | str:
        try:
            machine: Machine = self._client.run(this_machine, self._target, workers=[address])[address]
        except Exception as error:
            return str(error) if isinstance(error, TedslError) else f"{type(error).__name__}: {error}"
        return machine if machine.version == VERSION else f"tedsl {machine.version}, where this is {VERSION}"

    def _usable(self) -> list[str]:
        return [address for address, machine in self._workers.items() if machine == self.machine]

    def _dispatch(self) -> None:
        for address in self._usable():
            if self._waiting and address not in self._running:
                try:
                    if address not in self._opened:
                        self._client.run(_open, self._name, self._job, workers=[address])
                        self._opened.add(address)
                    key = f"{self._name}-{os.urandom(8).hex()}"
                    # In a closure, so that Dask does not take the tuples of the request apart.
                    task = _bound(self._name, self._waiting[0])
                    future = self._client.submit(task, key=key, workers=[address], retries=0)
                except Exception as error:
                    self._workers[address] = f"{type(error).__name__}: {error}"
                    continue
                self._running[address] = _Running(future, self._waiting.popleft())

    def _collect(self, address: str, future: Any, request: Request) -> Reply | None:
        """Return the reply, or put the request back if the worker was lost before it gave one."""
        cause = "it left the cluster"
        try:
            if future.done():
                reply: Reply = future.result(timeout=_CONNECT_SECONDS)
                return reply
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        with contextlib.suppress(Exception):
            future.cancel()
        self._workers.pop(address, None)
        self._opened.discard(address)
        self._losses[request] += 1
        if self._losses[request] < _MOST_LOSSES:
            self._waiting.appendleft(request)
            return None
        failure = Failure("crashed", f"{_MOST_LOSSES} Dask workers were lost over it; the last: {cause}")
        return Reply([failure] * len(request.candidates))


def _bound(tuner: str, request: Request) -> Any:
    return lambda: _evaluate(tuner, request)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise TargetError(f"tuning on a cluster needs Dask: {install_line('tune')}") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TargetError(
            f"cannot reach a Dask scheduler at {address!r} ({error}); give it as tcp://HOST:PORT"
        ) from None
