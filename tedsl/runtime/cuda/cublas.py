"""Make the calls of cuBLAS that a device program has among its steps."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

from tedsl.codegen.cuda.program import LIBRARY_SCRATCH_BYTES, Matrices, Product
from tedsl.errors import TargetError
from tedsl.ir.dtypes import byte_size
from tedsl.runtime.cuda.launcher import Launcher, Step, Words, stream_handle

_NAMES = ("libcublas.so.13", "libcublas.so.12")
# The numbers of library_types.h and cublas_api.h.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_NO_REDUCED_PRECISION_REDUCTION, _DEFAULT_ALGORITHM = 16, -1
_POINTER, _LONG = ctypes.c_void_p, ctypes.c_int64


def _loaded() -> ctypes.CDLL | None:
    for name in _NAMES:
        try:
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
    return None


def is_loaded() -> bool:
    """Tell whether something in this process, such as PyTorch, has loaded the library."""
    return _loaded() is not None


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return _loaded() or ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        raise TargetError(
            "this kernel calls cuBLAS, which is not installed: pip install nvidia-cublas, "
            'or build it for the target "cuda", without -libs'
        ) from None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        describe = _library().cublasGetStatusString
        describe.restype = ctypes.c_char_p
        raise TargetError(f"cuBLAS refused {name}: {describe(status).decode()}")


@functools.cache
def _handle(launcher: Launcher) -> tuple[ctypes.c_void_p, threading.Lock]:
    """A handle of our own, so that no setting of another library's applies. Its stream needs the lock."""
    handle = _POINTER()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _NO_REDUCED_PRECISION_REDUCTION)
    return handle, threading.Lock()


def prepare_product(
    launcher: Launcher, product: Product, words: Words, indices: Sequence[int], tf32: bool = False
) -> Step:
    """``product`` holds numbers. The addresses of its ``arguments`` are read from ``words`` at each call."""
    handle, lock = _handle(launcher)
    sized: Any = product
    batch, rows, columns, depth = sized.extents
    result, left, right = zip((sized.result, sized.left, sized.right), indices, strict=False)
    # cuBLAS wants the result's columns contiguous. If its rows are, compute its transpose.
    flip = _layout(product.result, rows, columns, False)[0]
    if flip:
        left, right, rows, columns = right, left, columns, rows
    operands = []
    for (matrices, index), shape in (
        (left, (rows, depth)),
        (right, (depth, columns)),
        (result, (rows, columns)),
    ):
        transposed, leading = _layout(matrices, *shape, flip)
        rest = [_TYPES[matrices.dtype], _LONG(leading), *[_LONG(matrices.strides[0])] * (batch > 1)]
        operands.append((transposed, index, matrices.offset * byte_size(matrices.dtype), rest))
    double = product.result.dtype == "float64"
    number = ctypes.c_double if double else ctypes.c_float
    alpha, beta = (ctypes.byref(number(each)) for each in (1, sized.accumulates))
    name = "cublasGemmStridedBatchedEx_64" if batch > 1 else "cublasGemmEx_64"
    head = operands[0][0], operands[1][0], _LONG(rows), _LONG(columns), _LONG(depth), alpha
    single = _COMPUTE_32F_FAST_TF32 if tf32 and product.left.dtype == "float32" else _COMPUTE_32F
    tail = *[_LONG(batch)] * (batch > 1), _COMPUTE_64F if double else single, _DEFAULT_ALGORITHM

    def enqueue(stream: Any) -> None:
        a, b, c = ((_POINTER(words[index] + offset), *rest) for _, index, offset, rest in operands)
        with lock:
            _call("cublasSetStream_v2", handle, _POINTER(stream_handle(stream or 0)))
            _call("cublasSetWorkspace_v2", handle, _POINTER(words[indices[3]]), _LONG(LIBRARY_SCRATCH_BYTES))
            _call(name, handle, *head, *a, *b, beta, *c, *tail)

    return enqueue


def _layout(matrices: Matrices, rows: int, columns: int, flip: bool) -> tuple[bool, int]:
    """Return whether cuBLAS must transpose a matrix of this shape, and its leading dimension."""
    strides: Any = matrices.strides[1:]
    down, across = strides[::-1] if flip else strides
    if rows == 1 or down == 1:
        return False, across if columns > 1 else rows
    return True, down
