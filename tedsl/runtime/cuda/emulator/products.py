"""Stands in for cuBLAS, with the checks that the emulator makes of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl.codegen.cuda.program import Product
from tedsl.ir.dtypes import numpy_dtype, working_dtype
from tedsl.runtime.cuda.emulator.device_memory import Memory
from tedsl.runtime.cuda.emulator.module import EmulatorFault


def multiply(product: Product, memories: Sequence[Memory]) -> None:
    """``product`` holds numbers, and ``memories`` are those of its ``arguments``."""
    batch, rows, columns, depth = product.extents
    wide = working_dtype(product.left.dtype)
    left = _read(memories[1], product.left, (batch, rows, depth)).astype(wide)
    right = _read(memories[2], product.right, (batch, depth, columns)).astype(wide)
    memory, result, shape = memories[0], product.result, (batch, rows, columns)
    with np.errstate(all="ignore"):
        total = left @ right + (_read(memory, result, shape) if product.accumulates else 0)
        memory.data.view(numpy_dtype(result.dtype))[_positions(memory, result, shape)] = total
    if memory.written is not None:
        memory.written[_positions(memory, result, shape)] = 1


def _positions(memory: Memory, matrices: Any, shape: Sequence[Any]) -> np.ndarray:
    steps = zip(np.indices(shape, sparse=True), matrices.strides, strict=True)
    positions: np.ndarray = matrices.offset + sum(index * stride for index, stride in steps)
    if positions.min() < 0 or (positions.max() + 1) * memory.buffer.item_bytes > memory.data.size:
        raise EmulatorFault(f"a call of cuBLAS reaches outside {memory.buffer.name.decode()}", "bounds")
    return positions


def _read(memory: Memory, matrices: Any, shape: Sequence[Any]) -> np.ndarray:
    positions = _positions(memory, matrices, shape)
    if memory.written is not None and not memory.written[positions].all():
        message = f"a call of cuBLAS reads {memory.buffer.name.decode()} where nothing has written yet"
        raise EmulatorFault(message, "unwritten")
    return np.asarray(memory.data.view(numpy_dtype(matrices.dtype))[positions])
