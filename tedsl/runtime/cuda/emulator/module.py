"""CUDA C text compiled for the emulator, and single launches of its kernels."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import math
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tedsl.codegen.cuda.program import DYNAMIC_SHARED, SizedLaunch
from tedsl.errors import TargetError, VerificationError
from tedsl.runtime.cuda.emulator import core
from tedsl.runtime.cuda.emulator.layout import read_layout
from tedsl.runtime.cuda.store import cached

MAX_DYNAMIC_SHARED = 227 * 1024
MAX_CLUSTER = 16
DEFAULT_STEPS = 2**29

_SOURCE_NAME = "kernel.cu"
# Without optimisation g++ is fastest, and keeps every access as the text has it.
_FLAGS = (
    *("-O0", "-nostdinc", "-nostdlib", "-fno-use-linker-plugin", "-fno-exceptions", "-fno-rtti"),
    *("-fno-asynchronous-unwind-tables", "-fno-extern-tls-init", "-fno-gnu-unique", "-fwrapv"),
    *(
        "-fsanitize=thread,bounds",
        "--param=tsan-instrument-func-entry-exit=0",
        "-fsanitize-coverage=trace-pc",
    ),
    *("-Werror=return-type", "-Werror=frame-larger-than=524288", "-Wl,-Bsymbolic", "-x", "c++", "-"),
)
_KERNEL = re.compile(r"^[^\n/]*?\b__global__\s+((?:void\s+|__\w+__\s*\([^)]*\)\s*)+)(\w+)\s*\(", re.MULTILINE)

_lock = threading.RLock()  # The core runs one launch at a time.


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


class EmulatorFault(VerificationError):
    """An emulated kernel did something that a GPU would trap on, hang on, or get wrong at random."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class Declaration(NamedTuple):
    """What a kernel's text says about how it may be launched."""

    max_threads: int | None
    cluster: tuple[int, ...]


class Module:
    """``source``, compiled unchanged between the shim and a list of entry points."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.kernels = {name: _declaration(attributes) for attributes, name in _KERNEL.findall(source)}
        text = self._text()
        self.image = cached(
            ("emulated kernel", *core.machine(), *_FLAGS, text), lambda: core.compile_library(_FLAGS, text)
        )
        self.layout = read_layout(self.image)

    def _text(self) -> str:
        dynamic_bytes = MAX_DYNAMIC_SHARED if DYNAMIC_SHARED in self.source else 1
        entries = [
            f'extern "C" int tedsl_entry_{name}(const long long *at) {{ return tedsl_call({name}, at); }}'
            for name in self.kernels
        ]
        return "\n".join(
            [
                _shim(),
                f'#line 1 "{_SOURCE_NAME}"',
                self.source,
                '#line 1 "entries"',
                f"__shared__ unsigned char {DYNAMIC_SHARED}[{dynamic_bytes}];",
                f'extern "C" void *tedsl_shared() {{ return {DYNAMIC_SHARED}; }}',
                *entries,
            ]
        )

    @contextlib.contextmanager
    def load(self) -> Iterator[LoadedModule]:
        """Load the code for this thread. It is unloaded afterwards, so idle kernels hold no memory."""
        with _lock:
            core.load_core()
            with core.library_file(self.image) as path:
                library = core.open_library(path)
            try:
                yield LoadedModule(self, library)
            finally:
                _ctypes.dlclose(library._handle)

    def quote(self, sites: Sequence[int]) -> list[str]:
        """Return the source line of each offset into the code, as far as the tools at hand can tell."""
        if not sites or shutil.which("addr2line") is None:
            return []
        # Debugging information changes no instruction, so only a fault pays for it. Some versions of
        # addr2line name the wrong file when they read DWARF 5.
        with core.library_file(core.compile_library(("-gdwarf-4", "-g1", *_FLAGS), self._text())) as path:
            command = ["addr2line", "--inlines", "--exe", path, *map(hex, sites)]
            places = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        lines = self.source.split("\n")
        numbers = dict.fromkeys(int(number) for number in re.findall(rf"{_SOURCE_NAME}:([1-9]\d*)", places))
        return [f"  line {number}:   {lines[number - 1].strip()}" for number in numbers]


class LoadedModule:
    def __init__(self, module: Module, library: ctypes.CDLL) -> None:
        self._module, self._library = module, library
        library.tedsl_shared.restype = ctypes.c_void_p
        self._image = _address(library.tedsl_shared) - module.layout.addresses["tedsl_shared"]
        variables = module.layout.thread_locals
        self._dynamic = [variable.name for variable in variables].index(DYNAMIC_SHARED)
        first = library.tedsl_shared() - variables[self._dynamic].offset
        self._shared = (core.SharedArray * len(variables))(
            *(core.SharedArray(name.encode(), first + offset, size) for offset, size, name in variables)
        )

    def parameter_count(self, kernel: str) -> int:
        return int(self._library[f"tedsl_entry_{kernel}"](None))

    def launch(self, launch: SizedLaunch, slots: Sequence[int], buffers: ctypes.Array[core.Buffer]) -> None:
        """Run one launch, which may touch only ``buffers``, and add to their counts."""
        if problem := self._mismatch(launch, len(slots)):
            raise EmulatorFault(f"kernel {launch.kernel!r} cannot be launched: {problem}", "launch")
        self._shared[self._dynamic].bytes = launch.shared_bytes
        request = core.Launch(
            _address(self._library[f"tedsl_entry_{launch.kernel}"]),
            (ctypes.c_int64 * (len(slots) + 1))(*slots),
            *(launch.grid, launch.block, launch.cluster),
            *(buffers, len(buffers), self._shared, len(self._shared)),
            *(self._image, self._module.layout.image_bytes),
        )
        library, limit = core.load_core(), _step_limit()
        try:
            outcome = library.tedsl_start(ctypes.byref(request))
            while outcome == core.PAUSED and request.cluster_steps < limit:
                outcome = library.tedsl_resume()
        finally:
            library.tedsl_finish()
        if outcome == core.FINISHED:
            return
        if outcome == core.PAUSED:
            kind = "hang"
            message = (
                f"one block took more than {limit} steps. If its loops do end, spread the work over "
                "more blocks, or raise TEDSL_EMULATOR_STEPS"
            )
        else:
            kind, message = request.fault.decode(), request.message.decode(errors="replace")
        lines = self._module.quote([site for site in (request.site, request.other_site) if site])
        raise EmulatorFault("\n".join([f"in kernel {launch.kernel!r}, {message}", "", *lines]).rstrip(), kind)

    def _mismatch(self, launch: SizedLaunch, arguments: int) -> str | None:
        declared = self._module.kernels.get(launch.kernel)
        if declared is None:
            return "the source does not define it"
        if (parameters := self.parameter_count(launch.kernel)) != arguments:
            return f"it has {parameters} parameters, and is given {arguments} arguments"
        if declared.max_threads is not None and math.prod(launch.block) > declared.max_threads:
            return f"a block of {launch.block} threads is more than its __launch_bounds__ allow"
        if declared.cluster != launch.cluster:
            return f"it is declared with clusters of {declared.cluster}, and launched with {launch.cluster}"
        if math.prod(launch.cluster) > MAX_CLUSTER:
            return f"no GPU has clusters of more than {MAX_CLUSTER} blocks"
        if launch.shared_bytes > MAX_DYNAMIC_SHARED:
            return f"no GPU has {launch.shared_bytes} bytes of shared memory for one block"
        return None


def _declaration(attributes: str) -> Declaration:
    bounds = re.search(r"__launch_bounds__\s*\(\s*(\d+)\s*[,)]", attributes)
    cluster = re.search(r"__cluster_dims__\s*\(([\d\s,]+)\)", attributes)
    extents = [int(extent) for extent in cluster[1].split(",")] if cluster else []
    return Declaration(int(bounds[1]) if bounds else None, (*extents, 1, 1, 1)[:3])


def _step_limit() -> int:
    text = os.environ.get("TEDSL_EMULATOR_STEPS") or str(DEFAULT_STEPS)
    if not text.isdecimal():
        raise TargetError(f"TEDSL_EMULATOR_STEPS must be a whole number, and it is {text!r}")
    return int(text)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _shim() -> str:
    return (core.FOLDER / "shim.h").read_text(encoding="utf-8")
