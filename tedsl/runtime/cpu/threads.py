"""The number of threads that kernels use, and which pool those threads belong to.

Two pools that spin between jobs would fight for the cores. So once PyTorch is in the process,
kernels run on the OpenMP runtime that it has loaded, and by default follow its thread count.
"""

from __future__ import annotations

import ctypes
import operator
import os
import sys
from typing import Any

from tedsl.errors import DTypeError, ShapeError
from tedsl.runtime.cpu.cores import usable_cores
from tedsl.runtime.cpu.native import MAX_THREADS, address_of, is_loaded

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_FORKED_WITHOUT_EXEC = 0x40


class _Settings:
    requested: int | None = None
    applied = False
    saw_torch = False
    forked = False
    openmp: tuple[int, ...] = ()


def set_num_threads(count: int | None) -> None:
    """Make every kernel of this process use at most ``count`` threads. ``None`` restores the default.

    The default is ``TEDSL_NUM_THREADS``, or else the number of cores that the process may use, and
    no more than PyTorch uses. Results do not depend on the count.
    """
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise DTypeError(f"set_num_threads takes an integer or None, not {type(count).__name__}")
        count = _in_range(operator.index(count), "the number of threads")
    _Settings.requested = count
    _Settings.applied = False
    runtime_address()


def get_num_threads() -> int:
    """Return the number of threads that a kernel called now would use at most."""
    runtime = runtime_address()
    workers = (ctypes.c_size_t * 2).from_address(runtime)[1]
    return int(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(workers)(runtime))


def pool_name() -> str:
    """Return whose threads run kernels: ``"tedsl"`` or ``"openmp"``."""
    runtime_address()
    return "openmp" if ctypes.c_size_t.from_address(address_of("openmp")).value else "tedsl"


def runtime_address() -> int:
    """Return the address of the ``struct runtime`` to give to kernels, set up for this process."""
    notice_torch()
    if not _Settings.applied:
        _apply()
    return address_of("runtime")


def notice_torch() -> None:
    """Move to PyTorch's threads if it has been imported since the last look."""
    if not _Settings.saw_torch and "torch._C" in sys.modules:
        _Settings.openmp = _find_openmp(sys.modules["torch._C"])
        _Settings.forked = _Settings.forked or _was_forked()
        _Settings.saw_torch = True
        _apply()


def _apply() -> None:
    chosen = _Settings.requested or _from_environment()
    ctypes.c_int32.from_address(address_of("threads")).value = chosen or min(usable_cores(), MAX_THREADS)
    launch, thread_number, max_threads = _Settings.openmp or (0, 0, 0)
    ctypes.c_size_t.from_address(address_of("thread_limit")).value = 0 if chosen else max_threads
    functions = (ctypes.c_size_t * 3).from_address(address_of("openmp"))
    functions[1], functions[2] = thread_number, max_threads
    # In the child of a fork, libgomp would wait for ever for the parent's threads.
    functions[0] = 0 if _Settings.forked else launch
    _Settings.applied = True


def _from_environment() -> int | None:
    text = os.environ.get("TEDSL_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and len(text) < 20):
        raise ShapeError(f"TEDSL_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return _in_range(int(text), "TEDSL_NUM_THREADS") if text else None


def _in_range(count: int, what: str) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ShapeError(f"{what} must be from 1 to {MAX_THREADS}, not {count}")
    return count


def _find_openmp(extension: Any) -> tuple[int, ...]:
    """Look through the libraries that PyTorch's extension depends on, so that no other copy is met."""
    try:
        library = ctypes.CDLL(extension.__file__, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
        return tuple(ctypes.c_size_t.from_buffer(library[name]).value for name in _OPENMP_FUNCTIONS)
    except (OSError, AttributeError):
        return ()


def _was_forked() -> bool:
    """Tell whether there was a fork before this module was imported, and so could see it."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _after_fork() -> None:
    _Settings.forked = True
    if is_loaded():
        ctypes.CFUNCTYPE(None)(address_of("after_fork"))()
        ctypes.c_size_t.from_address(address_of("openmp")).value = 0


os.register_at_fork(after_in_child=_after_fork)
