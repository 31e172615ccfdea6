"""Build and call by_hand.c."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SCRATCH_CLASSES = 2**18


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder) / "by_hand.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(str(built))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.fused.argtypes = [pointer, pointer, pointer, count, count, ctypes.c_int]
    library.fused.restype = ctypes.c_float
    library.copy.argtypes = [pointer, pointer, count]
    return library


def cross_entropy(
    x: np.ndarray, t: np.ndarray, gradient: np.ndarray | None, streams: bool
) -> Callable[[], Any]:
    """Return the call. Without ``gradient``, each call allocates one."""
    # Unlike a bare address, these pointers keep their arrays alive.
    fused, inputs = _library().fused, [each.ctypes.data_as(ctypes.c_void_p) for each in (x, t)]

    def allocating() -> Any:
        fresh = np.empty_like(x)
        return fused(*inputs, fresh.ctypes.data, *x.shape, streams), fresh

    if gradient is None:
        return allocating
    arguments = (*inputs, gradient.ctypes.data, *x.shape, streams)
    return lambda: (fused(*arguments), gradient)


def copy(source: np.ndarray, destination: np.ndarray) -> Callable[[], Any]:
    function, arguments = _library().copy, (source.ctypes.data, destination.ctypes.data, source.nbytes)
    return lambda: (function(*arguments), source, destination)
