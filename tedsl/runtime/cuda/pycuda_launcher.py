"""The launcher for programs that use PyCUDA: their context, their streams and their arrays."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.errors import TargetError, install_line
from tedsl.runtime.cuda import bindings
from tedsl.runtime.cuda.launcher import LAUNCHERS, Launcher, Step, Words, driver_error, stream_handle

_MAX_IDLE_SCRATCH = 8


@functools.cache
def _load_pycuda() -> Any:
    # Without a driver an installed PyCUDA fails to import too, and then the driver is the thing to name.
    if importlib.util.find_spec("pycuda"):
        bindings.load_driver()
    try:
        import pycuda.driver
    except ImportError as error:
        raise TargetError(
            f"-launcher=pycuda needs PyCUDA ({error}); leave the option out, or {install_line('pycuda')}"
        ) from None
    return pycuda.driver


@contextlib.contextmanager
def _our_errors() -> Iterator[Any]:
    pycuda = _load_pycuda()
    try:
        yield pycuda
    except pycuda.Error as error:
        request, failed, reason = str(error).partition(" failed: ")
        raise driver_error(*((request, reason) if failed else ("a request", request))) from error


@functools.cache
def _primary_context(device: int) -> Any:
    return _load_pycuda().Device(device).retain_primary_context()


def _identity(context: Any) -> int:
    """A new context may get the handle of a destroyed one, but never its id. PyCUDA lacks this call."""
    return int(bindings.call(bindings.load_driver().cuCtxGetId, context.handle))


def require_pycuda_context(launcher: Launcher) -> None:
    """Refuse to give ``GPUArray``s to a launcher in another context than theirs."""
    context = _load_pycuda().Context.get_current()
    if context is None or context.handle != launcher.context_handle:
        raise TargetError(
            "a GPUArray can only be used while its PyCUDA context is current, and with "
            "-launcher=cuda-bindings that must be the primary one (import pycuda.autoprimaryctx)"
        )


def pycuda_launcher(device: int | None) -> Launcher:
    """Use PyCUDA's current context, unless another library's arrays name a ``device``, or there is none."""
    with _our_errors() as pycuda:
        context = pycuda.Context.get_current() if device is None else None
        is_primary = context is None
        if is_primary:
            device = bindings.current_device() if device is None else device
            context = _primary_context(device)
        key = ("pycuda", _identity(context))
        if key not in LAUNCHERS:
            LAUNCHERS.setdefault(key, PyCudaLauncher(context, is_primary))
        return LAUNCHERS[key]


class PyCudaLauncher(Launcher):
    def __init__(self, context: Any, is_primary: bool) -> None:
        self._is_primary = is_primary
        self._pycuda = _load_pycuda()
        self._context, self._identity = context, _identity(context)
        self.context_handle = context.handle
        with self.activate():
            device = bindings.current_device()
        self._device = self._pycuda.Device(device)
        # PyCUDA has no stream-ordered allocator, and freeing waits for the GPU. So each stream keeps
        # its last block, with its size and with the stream itself, lest its handle be used again.
        self._idle_scratch: dict[int, tuple[Any, int, Any]] = {}
        super().__init__(device)

    def is_reachable(self) -> bool:
        # The program may have destroyed a context of its own, and then the handle must not be used.
        current = self._pycuda.Context.get_current()
        return self._is_primary or (current is not None and _identity(current) == self._identity)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with _our_errors() as pycuda:
            # PyCUDA's own stack does not see a context that another library has made current.
            current = int(bindings.call(bindings.load_driver().cuCtxGetCurrent))
            ours = pycuda.Context.get_current()
            if ours is not None and ours.handle == current == self.context_handle:
                yield
                return
            self._context.push()
            try:
                yield
            finally:
                pycuda.Context.pop()
                if ours is not None and ours.handle != current:  # PyCUDA has put back its own.
                    bindings.load_driver().cuCtxSetCurrent(current)

    def adopt_stream(self, stream: Any) -> Any:
        if isinstance(stream, self._pycuda.Stream):
            return stream
        if stream_handle(stream):
            raise TargetError(
                "PyCUDA cannot launch on another library's stream. Use the default stream, a "
                'pycuda.driver.Stream, or the target "cuda -launcher=cuda-bindings".'
            )
        return None

    def lasting_stream(self, stream: Any) -> Any:
        return stream

    def device_attribute(self, attribute: int) -> int:
        return int(self._device.get_attribute(self._pycuda.device_attribute(attribute)))

    def load(self, cubin: bytes, names: Sequence[str]) -> dict[str, Any]:
        module = self._pycuda.module_from_buffer(cubin)
        return {name: module.get_function(name) for name in names}

    def function_attribute(self, function: Any, attribute: int) -> int:
        return int(function.get_attribute(self._pycuda.function_attribute(attribute)))

    def set_function_attribute(self, function: Any, attribute: int, value: int) -> None:
        function.set_attribute(self._pycuda.function_attribute(attribute), value)

    def prepare_launch(
        self, function: Any, launch: SizedLaunch, words: Words, indices: Sequence[int]
    ) -> Step:
        def enqueue(stream: Any) -> None:
            # The public ways to call a function all end here, but also use calls that CUDA has deprecated.
            packed = struct.pack(f"{len(indices)}q", *(words[index] for index in indices))
            function._launch_kernel(launch.grid, launch.block, packed, launch.shared_bytes, stream)

        return enqueue

    @contextlib.contextmanager
    def scratch(self, size: int, stream: Any) -> Iterator[int]:
        handle = stream.handle if stream else 0
        block = self._idle_scratch.pop(handle, None)
        if block is None or block[1] < size:
            block = None  # Free the old block before asking for the larger one.
            block = (self._pycuda.mem_alloc(size), size, stream)
        try:
            yield int(block[0])
        finally:
            if len(self._idle_scratch) >= _MAX_IDLE_SCRATCH:
                self._idle_scratch.clear()
            self._idle_scratch[handle] = block

    def allocate(self, size: int, stream: Any) -> tuple[Any, int]:
        owner = self._pycuda.mem_alloc(max(size, 1))
        return owner, int(owner)

    def allocate_mapped(self, count: int) -> tuple[np.ndarray, int]:
        words = self._pycuda.pagelocked_empty(
            count, np.int64, mem_flags=self._pycuda.host_alloc_flags.DEVICEMAP
        )
        return words, int(words.base.get_device_pointer())

    def upload(self, address: int, data: np.ndarray, stream: Any) -> None:
        self._pycuda.memcpy_htod_async(address, data, stream)
        self.wait_for(self.record(stream))

    def download(self, data: np.ndarray, address: int, stream: Any) -> None:
        self._pycuda.memcpy_dtoh_async(data, address, stream)

    def record(self, stream: Any) -> Any:
        return self._pycuda.Event().record(stream)

    def is_done(self, event: Any) -> bool:
        return bool(event.query())

    def wait_for(self, event: Any) -> None:
        event.synchronize()

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(end.time_since(start)) / 1000

    def wait_for_device(self) -> None:
        self._pycuda.Context.synchronize()
