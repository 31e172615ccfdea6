"""The kernel for the CUDA targets, on a GPU or in the emulator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tedsl.codegen.cuda.nvrtc import Resources, compile_cuda
from tedsl.errors import TargetError
from tedsl.ir.cached import cached_property
from tedsl.runtime.arguments import Binding, index_error, spread
from tedsl.runtime.arrays import is_on_gpu
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.cuda import bindings, call, streams
from tedsl.runtime.cuda.arrays import device_view, library_of
from tedsl.runtime.cuda.launcher import (
    CAPABILITY_MAJOR,
    CAPABILITY_MINOR,
    Launcher,
    stream_handle,
    synchronize,
)
from tedsl.runtime.cuda.loaded import LoadedProgram
from tedsl.runtime.cuda.prepared import CallCache, PreparedCall, can_prepare
from tedsl.runtime.cuda.store import CUBIN, PTX, cached_cubin, unpack
from tedsl.runtime.cuda.timer import DeviceTimer
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.staging import run_on_host

if TYPE_CHECKING:
    from tedsl.runtime.cuda.emulator.module import Module
    from tedsl.runtime.cuda.emulator.traffic import Traffic


class CudaKernel(Kernel):
    """A kernel for ``"cuda"`` or ``"cuda -emulate"``. Only calling one for ``"cuda"`` needs a GPU."""

    _NATIVE_SUFFIX = ".cu"

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self.program = unpack(artifact)
        self._loaded: dict[Launcher, LoadedProgram] = {}
        self._prepared: CallCache[PreparedCall] = CallCache()

    @property
    def resources(self) -> dict[str, Resources]:
        """The registers, spills and shared memory of each ``__global__`` function, from NVRTC."""
        return dict(compile_cuda(self.program.source, self.target.arch).resources)

    def traffic(self, *args: Any) -> Traffic:
        """Make one call in the emulator, whatever the target, and return its launches and global traffic."""
        return self._emulate(args)[1]

    def synchronize(self) -> None:
        """Wait for the GPU, and raise the ``BoundsError`` of any earlier call that met a bad index."""
        synchronize()

    def prepared_for(self, args: Sequence[Any]) -> PreparedCall | None:
        """Return the quick way to repeat a call that has been made, if it has one."""
        return self._prepared.get(CallCache.key(args))

    def _call(self, *args: Any) -> Any:
        key = CallCache.key(args)
        prepared = self._prepared.get(key)
        if prepared is not None and (result := prepared(args)) is not None:
            return result
        if self.target.emulate:
            return self._emulate(args)[0]
        signature = self.signature
        values = spread(signature, args)
        placement = call.place(signature, values, self.target.launcher)
        launcher = placement.launcher
        with launcher.activate():
            if streams.is_capturing(stream_handle(placement.stream or 0)):
                return self._capture(placement, values)
            launcher.release_finished()
            if launcher not in self._loaded:
                launcher.unload_retired()
            program = self._loaded.get(launcher) or self._load(launcher)
            if program.has_report():
                launcher.raise_reported()
            if not placement.libraries:
                run = functools.partial(call.call_with_host_arrays, signature, program, placement)
                return run_on_host(signature, args, run)
            result, binding = call.call_with_device_arrays(signature, program, placement, values)
        if key is not None and prepared is None and can_prepare(signature, placement.libraries, values):
            self._prepared.add(key, PreparedCall(signature, program, binding, args))
        return result

    def _capture(self, placement: call.Placement, values: list[Any]) -> Any:
        """Add the call to a graph. Any wait, or query of an event, would spoil that."""
        call.check_capturable(self.signature, placement, values)
        launcher = placement.launcher
        with streams.relaxed_capture():
            program = self._loaded.get(launcher) or self._load(launcher)
            launcher.captured.add(program)
            return call.call_with_device_arrays(self.signature, program, placement, values)[0]

    def _load(self, launcher: Launcher) -> LoadedProgram:
        cubin, tf32 = self._artifact.files.get(CUBIN), "tf32" in self.target.features
        program = LoadedProgram(self.program, cubin, self.target.arch, launcher, tf32)
        return self._loaded.setdefault(launcher, program)

    @cached_property
    def _module(self) -> Module:
        from tedsl.runtime.cuda.emulator.module import Module

        return Module(self.program.source)

    def _emulate(self, args: Sequence[Any]) -> tuple[Any, Traffic]:
        from tedsl.runtime.cuda.emulator.run import emulate

        counted = []

        def run(arrays: list[Any], binding: Binding) -> None:
            traffic, error = emulate(
                self.program, self._module, arrays, binding, self.target.max_shared_bytes
            )
            if error[0]:
                raise index_error(self.signature, error)
            counted.append(traffic)

        return run_on_host(self.signature, args, run), counted[0]

    def _timer(self, args: Sequence[Any]) -> Callable[[int], float]:
        if self.target.emulate:
            raise TargetError(
                'times in the emulator say nothing of a GPU\'s; benchmark a kernel for "cuda" on one, '
                "or count what this one moves with its traffic method"
            )
        launcher, stream, _ = call.place(self.signature, spread(self.signature, args), self.target.launcher)
        return DeviceTimer(launcher, stream, functools.partial(self, *args))

    def _sources(self) -> dict[str, Callable[[], str]]:
        def ptx() -> str:
            stored = self._artifact.files.get(PTX)
            return stored.decode() if stored else compile_cuda(self.program.source, self.target.arch).ptx

        return {"cuda": lambda: self.program.source, "ptx": ptx}

    def _native_files(self, path: str) -> dict[str, bytes]:
        from tedsl.runtime.cuda.export import launcher_files

        cubin = self._artifact.files.get(CUBIN) or cached_cubin(self.program.source, self.target.arch)
        return launcher_files(self.program, cubin, self.target.arch, path)


@functools.cache
def device_arch() -> int | None:
    """Return the compute capability of the current GPU (90 for sm_90), or ``None`` if there is none."""
    try:
        driver = bindings.load_driver()
        device = bindings.call(driver.cuDeviceGet, bindings.current_device())
        major, minor = (
            bindings.call(driver.cuDeviceGetAttribute, driver.CUdevice_attribute(attribute), device)
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
    except TargetError:
        return None
    return int(10 * major + minor)


def describe(value: Any) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and the shape of an array in GPU memory, and ``None`` for anything else."""
    if not is_on_gpu(value):
        return None
    view = device_view(value, library_of(value), 0, f"a {type(value).__name__}")
    return view.dtype, view.shape
