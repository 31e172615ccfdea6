"""The one interface to a GPU, which cuda-bindings and PyCUDA each implement."""

from __future__ import annotations

import array
import collections
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.errors import DTypeError, TargetError
from tedsl.ir.signature import ERROR_WORDS, CheckSite, Signature
from tedsl.runtime.arguments import index_error

# The driver's numbers for attributes of functions and of devices.
STATIC_SHARED_BYTES, MAX_DYNAMIC_SHARED_BYTES, NON_PORTABLE_CLUSTER_SIZE = 1, 8, 14
MULTIPROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_SHARED_BYTES_OPT_IN = 16, 75, 76, 97
PORTABLE_CLUSTER_SIZE = 8

Words: TypeAlias = "array.array[int]"
"""A table of 8-byte arguments. It must keep its length, since the driver is given addresses in it."""
Step: TypeAlias = Callable[[Any], None]
"""Puts some work on the stream that it is given."""

_ADVICE = {
    "out of memory": "Free some GPU memory, or use a smaller batch.",
    "too many resources": "Its blocks need more registers than the GPU has: bind fewer threads.",
    "illegal": "The context is now unusable: restart the process. The cause may be any earlier launch.",
    "initialization": "After a fork, CUDA cannot be used: start processes with 'spawn'.",
    "kernel image": "The driver may be older than the CUDA release of NVRTC: update the driver.",
    "no cuda-capable": 'Use the target "cuda -emulate" to run the same code without a GPU.',
}


class DriverError(TargetError):
    """The CUDA driver refused a request."""


def driver_error(request: str, reason: str) -> DriverError:
    advice = next((f" {text}" for cause, text in _ADVICE.items() if cause in reason.lower()), "")
    return DriverError(f"the CUDA driver refused {request}: {reason}.{advice}")


class ErrorSlot(NamedTuple):
    """Host memory that the GPU can write, so that a report can be seen without waiting for it."""

    signature: Signature
    words: np.ndarray
    address: int


class Launcher(ABC):
    """One context on one GPU. Every method but ``activate`` and ``synchronize`` needs it active.

    A ``stream`` is what ``adopt_stream`` returned.
    """

    context_handle: int

    def __init__(self, device: int) -> None:
        self.device = device
        self.arch = 10 * self.device_attribute(CAPABILITY_MAJOR) + self.device_attribute(CAPABILITY_MINOR)
        self.max_shared_bytes = self.device_attribute(MAX_SHARED_BYTES_OPT_IN)
        self.multiprocessors = self.device_attribute(MULTIPROCESSORS)
        self.staging_kernels: dict[str, Any] = {}
        self.captured: set[Any] = set()
        """Programs that a graph may launch. Nothing tells when a graph is gone, so they stay loaded."""
        self.retired: collections.deque[Any] = collections.deque()
        """Functions whose kernel is gone. A destructor cannot wait for them: that would break a capture."""
        self._error_slots: dict[tuple[CheckSite, ...], ErrorSlot] = {}
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()
        self._lock = threading.Lock()

    def error_slot(self, signature: Signature) -> ErrorSlot:
        """Return the slot for kernels with these checks. It outlives them, and so do their reports."""
        with self._lock:
            if signature.sites not in self._error_slots:
                words, address = self.allocate_mapped(ERROR_WORDS)
                words[:] = 0
                self._error_slots[signature.sites] = ErrorSlot(signature, words, address)
            return self._error_slots[signature.sites]

    def raise_reported(self, own: ErrorSlot | None = None) -> None:
        """Raise, once, a bad index that the GPU has reported. ``own`` is that of the call in progress."""
        for slot in [*([own] if own else []), *self._error_slots.values()]:
            if not slot.words[0]:
                continue
            with self._lock, self.activate():
                self.wait_for_device()  # The rest of the report may still be on its way.
                words, slot.words[:] = slot.words.tolist(), 0
            if words[0]:
                error = index_error(slot.signature, words)
                if slot is not own:
                    error.add_note("An earlier call on the GPU met this index. Its results are not valid.")
                raise error

    def synchronize(self) -> None:
        with self.activate():
            self.wait_for_device()
            self.release_finished()
            self.unload_retired()
        self.raise_reported()

    def unload_retired(self) -> None:
        """Drop the retired functions, and with them their modules, once their launches are done."""
        with self._lock:
            functions = [self.retired.popleft() for _ in range(len(self.retired))]
        if functions:
            self.wait_for_device()

    def launch(self, function: Any, launch: SizedLaunch, slots: Sequence[int], stream: Any) -> None:
        self.prepare_launch(function, launch, array.array("q", slots), range(len(slots)))(stream)

    def hold(self, objects: Any, stream: Any) -> None:
        """Keep ``objects`` alive until the work that is now on ``stream`` is done."""
        self._held.append((self.record(stream), objects))

    def release_finished(self) -> None:
        while self._held:
            with self._lock:
                if not self._held or not self.is_done(self._held[0][0]):
                    return
                finished = self._held.popleft()
            del finished  # Outside the lock: this may run another library's destructor.

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Make the context current, and then restore the caller's."""

    @abstractmethod
    def adopt_stream(self, stream: Any) -> Any:
        """Take a stream's handle, or a PyCUDA stream."""

    @abstractmethod
    def lasting_stream(self, stream: Any) -> Any:
        """Return ``stream`` or a new one, which any thread may use for as long as the result is kept."""

    @abstractmethod
    def device_attribute(self, attribute: int) -> int: ...

    @abstractmethod
    def load(self, cubin: bytes, names: Sequence[str]) -> dict[str, Any]:
        """Return the named functions. Their module is unloaded when they are all gone."""

    @abstractmethod
    def function_attribute(self, function: Any, attribute: int) -> int: ...

    @abstractmethod
    def set_function_attribute(self, function: Any, attribute: int, value: int) -> None: ...

    @abstractmethod
    def prepare_launch(
        self, function: Any, launch: SizedLaunch, words: Words, indices: Sequence[int]
    ) -> Step:
        """Return a step that launches with whatever ``words`` then holds at ``indices``."""

    @abstractmethod
    def scratch(self, size: int, stream: Any) -> AbstractContextManager[int]:
        """Lend device memory to the work that is put on ``stream`` meanwhile, without waiting for it."""

    @abstractmethod
    def allocate(self, size: int, stream: Any) -> tuple[Any, int]:
        """Return an object that owns new device memory, and its address. ``stream`` is a lasting one.

        Work that follows ``stream`` may use the memory. Once the object is dropped, the memory outlives
        all work that is by then on any stream.
        """

    @abstractmethod
    def allocate_mapped(self, count: int) -> tuple[np.ndarray, int]:
        """Return ``count`` int64 words of host memory, and their address on the device."""

    @abstractmethod
    def upload(self, address: int, data: np.ndarray, stream: Any) -> None:
        """Copy flat bytes to the device. ``data`` is not needed once this returns."""

    @abstractmethod
    def download(self, data: np.ndarray, address: int, stream: Any) -> None:
        """Copy flat bytes from the device. They have arrived once the stream has been waited for."""

    @abstractmethod
    def record(self, stream: Any) -> Any:
        """Return an event that follows the work that is now on ``stream``."""

    @abstractmethod
    def is_done(self, event: Any) -> bool: ...

    @abstractmethod
    def wait_for(self, event: Any) -> None: ...

    @abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def wait_for_device(self) -> None: ...

    def is_reachable(self) -> bool:
        """Tell whether the context is known to exist still."""
        return True


LAUNCHERS: dict[tuple[str, int], Launcher] = {}
"""Every launcher in use, by its kind and its context."""

chosen_stream: contextvars.ContextVar[Any] = contextvars.ContextVar("tedsl stream", default=None)


def synchronize() -> None:
    """Wait for all work on the GPUs that tedsl has used, and raise any ``BoundsError`` that it met."""
    for launcher in list(LAUNCHERS.values()):
        if launcher.is_reachable():
            launcher.synchronize()


@contextmanager
def use_stream(stream: Any) -> Iterator[None]:
    """Launch on ``stream``, a PyCUDA ``Stream`` or a handle, for arrays whose library has no current one."""
    if not isinstance(stream_handle(stream), int) or not 0 <= stream_handle(stream) < 2**64:
        raise DTypeError(f"use_stream takes a PyCUDA Stream or a stream's handle as an int, not {stream!r}")
    token = chosen_stream.set(stream)
    try:
        yield
    finally:
        chosen_stream.reset(token)


def stream_handle(stream: Any) -> Any:
    """Return the handle of a stream, with 0 for the default stream, which also goes by 1."""
    handle = getattr(stream, "handle", stream)
    return 0 if handle == 1 else handle
