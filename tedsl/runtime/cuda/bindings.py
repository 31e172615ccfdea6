"""The default launcher: the driver's API through cuda-bindings, in a device's primary context."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tedsl.codegen.cuda.program import SizedLaunch
from tedsl.errors import TargetError, install_line
from tedsl.ir.cached import cached_property
from tedsl.runtime.cuda.launcher import (
    LAUNCHERS,
    DriverError,
    Launcher,
    Step,
    Words,
    driver_error,
    stream_handle,
)

LEGACY_STREAM = 1
"""The default stream. 0 will not do: a setting of cuda-bindings makes that the thread's own."""
NO_TIMING = 0x2  # CU_EVENT_DISABLE_TIMING
_NON_BLOCKING = 0x1  # CU_STREAM_NON_BLOCKING
_MAPPED = 0x2  # CU_MEMHOSTALLOC_DEVICEMAP
_MEMORY_POOLS_SUPPORTED = 115
_POOL_SHARE = 16
"""At a wait, the pool keeps up to this part of the GPU's memory. By default it would keep none."""
_ALREADY_ACTIVE = contextlib.nullcontext()


@functools.cache
def load_driver() -> Any:
    """Return the initialised ``cuda.bindings.driver``, or say why this machine cannot run on a GPU."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise TargetError(f"running on a GPU needs cuda-bindings: {install_line('cuda')}") from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise TargetError(
            "this machine has no NVIDIA driver, so it cannot run a kernel on a GPU. "
            'Use the target "cuda -emulate" to run the same code on the CPU.'
        ) from None
    if status:
        raise _refusal(driver, "cuInit", status)
    return driver


def call(function: Any, *arguments: Any) -> Any:
    """Call the driver, and return its result, if it has one."""
    result = function(*arguments)
    if result[0]:
        raise _refusal(load_driver(), function.__name__, result[0])
    return result[-1]


def _refusal(driver: Any, request: str, status: Any) -> DriverError:
    unknown, text = driver.cuGetErrorString(status)
    return driver_error(request, status.name if unknown else f"{text.decode()} ({status.name})")


def current_device() -> int:
    """Return the device of the current context, or else the first."""
    status, device = load_driver().cuCtxGetDevice()
    return 0 if status else int(device)


def device_holding(address: int) -> int:
    driver = load_driver()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call(driver.cuPointerGetAttribute, attribute, address))


def bindings_launcher(device: int | None) -> Launcher:
    key = ("cuda-bindings", current_device() if device is None else device)
    return LAUNCHERS.get(key) or LAUNCHERS.setdefault(key, BindingsLauncher(key[1]))


class _Owner:
    """A driver's handle, which is released when the last reference to this goes."""

    def __init__(self, handle: Any, release: Callable[[Any], None]) -> None:
        self.handle = handle
        weakref.finalize(self, release, handle).atexit = False


class _Launch:
    """The arguments of ``cuLaunchKernel``, which copies the values at ``addresses`` before it returns."""

    def __init__(
        self, driver: Any, function: Any, launch: SizedLaunch, words: Words, addresses: Words
    ) -> None:
        self._driver, self._kernel, self._kept = driver, launch.kernel, (function, words, addresses)
        self._head = (function[0], *launch.grid, *launch.block, launch.shared_bytes)
        self._parameters = addresses.buffer_info()[0]

    def enqueue(self, stream: int) -> None:
        (status,) = self._driver.cuLaunchKernel(*self._head, stream, self._parameters, 0)
        if status:
            raise _refusal(self._driver, f"to launch {self._kernel!r}", status)


class BindingsLauncher(Launcher):
    def __init__(self, device: int) -> None:
        self._driver = driver = load_driver()
        self._device = call(driver.cuDeviceGet, device)
        self._context = call(driver.cuDevicePrimaryCtxRetain, self._device)
        self.context_handle = int(self._context)
        self._has_pools = bool(self.device_attribute(_MEMORY_POOLS_SUPPORTED))
        super().__init__(device)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        if int(call(self._driver.cuCtxGetCurrent)) == self.context_handle:
            return _ALREADY_ACTIVE
        return self._pushed()

    @contextlib.contextmanager
    def _pushed(self) -> Iterator[None]:
        call(self._driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _owner(self, handle: Any, release: Any) -> _Owner:
        def release_in_context(handle: Any) -> None:
            with contextlib.suppress(DriverError), self.activate():
                release(handle)

        return _Owner(handle, release_in_context)

    def adopt_stream(self, stream: Any) -> int:
        return int(stream_handle(stream)) or LEGACY_STREAM

    def lasting_stream(self, stream: int) -> int | _Owner:
        # A bare handle may be destroyed at any time, and the per-thread one differs in the next thread.
        if stream == LEGACY_STREAM:
            return stream
        handle = call(self._driver.cuStreamCreate, _NON_BLOCKING)
        return self._owner(int(handle), self._driver.cuStreamDestroy)

    def device_attribute(self, attribute: int) -> int:
        driver = self._driver
        return int(call(driver.cuDeviceGetAttribute, driver.CUdevice_attribute(attribute), self._device))

    def load(self, cubin: bytes, names: Sequence[str]) -> dict[str, Any]:
        driver = self._driver
        module = self._owner(call(driver.cuModuleLoadData, cubin), driver.cuModuleUnload)
        return {
            name: (call(driver.cuModuleGetFunction, module.handle, name.encode()), module) for name in names
        }

    def function_attribute(self, function: Any, attribute: int) -> int:
        driver = self._driver
        return int(call(driver.cuFuncGetAttribute, driver.CUfunction_attribute(attribute), function[0]))

    def set_function_attribute(self, function: Any, attribute: int, value: int) -> None:
        call(
            self._driver.cuFuncSetAttribute, function[0], self._driver.CUfunction_attribute(attribute), value
        )

    def prepare_launch(
        self, function: Any, launch: SizedLaunch, words: Words, indices: Sequence[int]
    ) -> Step:
        first = words.buffer_info()[0]
        addresses = array.array("Q", [first + 8 * index for index in indices])
        return _Launch(self._driver, function, launch, words, addresses).enqueue

    @cached_property
    def _pool(self) -> Any:
        """A pool of our own: the default one's settings belong to the whole process."""
        driver = self._driver
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device
        pool = call(driver.cuMemPoolCreate, properties)
        kept = driver.cuuint64_t(call(driver.cuDeviceTotalMem, self._device) // _POOL_SHARE)
        call(
            driver.cuMemPoolSetAttribute,
            pool,
            driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            kept,
        )
        return pool

    @contextlib.contextmanager
    def scratch(self, size: int, stream: int) -> Iterator[int]:
        if not self._has_pools:
            owner, address = self.allocate(size, stream)
            try:
                yield address
            finally:
                self.hold(owner, stream)
            return
        pointer = call(self._driver.cuMemAllocFromPoolAsync, size, self._pool, stream)
        try:
            yield int(pointer)
        finally:
            self._driver.cuMemFreeAsync(pointer, stream)

    def allocate(self, size: int, stream: int | _Owner) -> tuple[Any, int]:
        driver, size = self._driver, max(size, 1)
        if not self._has_pools:
            pointer = call(driver.cuMemAlloc, size)
            return self._owner(pointer, self._wait_and_free), int(pointer)
        pointer = call(driver.cuMemAllocFromPoolAsync, size, self._pool, self.adopt_stream(stream))
        return self._owner(pointer, functools.partial(self._free_after_all_work, stream)), int(pointer)

    def _wait_and_free(self, pointer: Any) -> None:
        # The driver says only that freeing may wait for the work that uses the memory.
        self.wait_for_device()
        self._driver.cuMemFree(pointer)

    def _free_after_all_work(self, stream: int | _Owner, pointer: Any) -> None:
        """Nothing tells on which streams another library has used the memory, so ``stream`` follows all."""
        driver, handle = self._driver, self.adopt_stream(stream)
        event = call(driver.cuEventCreate, NO_TIMING)
        try:
            call(driver.cuCtxRecordEvent, self._context, event)
            call(driver.cuStreamWaitEvent, handle, event, 0)
            call(driver.cuMemFreeAsync, pointer, handle)
        finally:
            driver.cuEventDestroy(event)

    def allocate_mapped(self, count: int) -> tuple[np.ndarray, int]:
        host = int(call(self._driver.cuMemHostAlloc, 8 * count, _MAPPED))
        words = np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(host))
        return words, int(call(self._driver.cuMemHostGetDevicePointer, host, 0))

    def upload(self, address: int, data: np.ndarray, stream: int) -> None:
        call(self._driver.cuMemcpyHtoDAsync, address, data.ctypes.data, data.nbytes, stream)
        self.wait_for(self.record(stream))  # A copy from pinned memory returns before it has read it.

    def download(self, data: np.ndarray, address: int, stream: int) -> None:
        call(self._driver.cuMemcpyDtoHAsync, data.ctypes.data, address, data.nbytes, stream)

    def record(self, stream: int) -> _Owner:
        event = self._owner(call(self._driver.cuEventCreate, 0), self._driver.cuEventDestroy)
        call(self._driver.cuEventRecord, event.handle, stream)
        return event

    def is_done(self, event: _Owner) -> bool:
        return bool(self._driver.cuEventQuery(event.handle)[0] != self._driver.CUresult.CUDA_ERROR_NOT_READY)

    def wait_for(self, event: _Owner) -> None:
        call(self._driver.cuEventSynchronize, event.handle)

    def seconds_between(self, start: _Owner, end: _Owner) -> float:
        return float(call(self._driver.cuEventElapsedTime, start.handle, end.handle)) / 1000

    def wait_for_device(self) -> None:
        call(self._driver.cuCtxSynchronize)
