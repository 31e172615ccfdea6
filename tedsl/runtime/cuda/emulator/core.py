"""The emulator's C++ core: building it, loading it, and the structures that it shares with Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tedsl.errors import TargetError
from tedsl.runtime.cuda.store import cached

FOLDER = Path(__file__).parent
FINISHED, PAUSED = 1, 2
"""Of ``enum Outcome`` in state.h. Any other outcome is a fault."""
WIDTHS = (1, 2, 4, 8, 16)

_CORE_FILES = (
    "core.cpp",
    "state.h",
    "fibers.h",
    "races.h",
    "traffic.h",
    "memory.h",
    "barriers.h",
    "matrices.h",
    "copies.h",
)
# Control-flow protection would refuse the jump from one fiber's stack to another's.
_CORE_FLAGS = ("-O2", "-fvisibility=hidden", "-fno-plt", "-fcf-protection=none")

_int = ctypes.c_int64
_Triple = ctypes.c_uint32 * 3


class Counts(ctypes.Structure):
    _fields_ = (("accesses", _int * len(WIDTHS)), ("requests", _int), ("sectors", _int))


class Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("bytes", _int),
        ("item_bytes", _int),
        ("writable", _int),
        ("written", ctypes.c_void_p),
        ("reads", Counts),
        ("writes", Counts),
        ("atomics", Counts),
    )


class SharedArray(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("address", ctypes.c_void_p), ("bytes", _int))


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("slots", ctypes.POINTER(_int)),
        ("grid", _Triple),
        ("block", _Triple),
        ("cluster", _Triple),
        ("buffers", ctypes.POINTER(Buffer)),
        ("buffer_count", _int),
        ("shared", ctypes.POINTER(SharedArray)),
        ("shared_count", _int),
        ("image", ctypes.c_void_p),
        ("image_bytes", _int),
        ("cluster_steps", _int),
        ("site", _int),
        ("other_site", _int),
        ("fault", ctypes.c_char_p),
        ("message", ctypes.c_char * 1024),
    )


@functools.cache
def load_core() -> ctypes.CDLL:
    """Return the core. Its symbols are global, so kernels need not be linked against it."""
    sources = [(FOLDER / name).read_text(encoding="utf-8") for name in _CORE_FILES]
    image = cached(
        ("emulator core", *machine(), *_CORE_FLAGS, *sources),
        lambda: compile_library([*_CORE_FLAGS, str(FOLDER / "core.cpp")]),
    )
    with library_file(image) as path:
        return open_library(path, os.RTLD_GLOBAL)


@functools.cache
def machine() -> tuple[str, ...]:
    """What decides whether a library that was built earlier can be loaded here."""
    if sys.platform != "linux":
        raise TargetError("the CUDA emulator runs only on Linux; use WSL or a container, or target='llvm'")
    return (platform.machine(), *platform.libc_ver())


def compile_library(arguments: Sequence[str], source: str = "") -> bytes:
    """Run g++ with ``source`` as its input, and return the shared library that it makes."""
    compiler = shutil.which("g++")
    if compiler is None:
        raise TargetError(
            "the CUDA emulator compiles kernels with g++, which is not on the PATH. "
            "Install it (on Debian or Ubuntu: apt install g++)."
        )
    with tempfile.TemporaryDirectory(prefix="tedsl-") as folder:
        output = Path(folder, "library.so")
        command = [compiler, "-std=c++17", "-shared", "-fPIC", "-pipe", *arguments, "-o", str(output)]
        result = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        if result.returncode:
            log = "\n".join(result.stderr.decode(errors="replace").splitlines()[:30])
            raise TargetError(f"g++ could not compile CUDA C for the emulator:\n{log}")
        return output.read_bytes()


@contextlib.contextmanager
def library_file(image: bytes) -> Iterator[str]:
    """Give ``image`` a path for as long as it takes to load it."""
    with tempfile.NamedTemporaryFile(prefix="tedsl-", suffix=".so") as file:
        file.write(image)
        file.flush()
        yield file.name


def open_library(path: str, mode: int = os.RTLD_LOCAL) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, mode)
    except OSError as error:
        raise TargetError(
            f"the CUDA emulator could not load compiled code: {error}. "
            "If that folder may not hold programs, point TMPDIR at one that may."
        ) from None
