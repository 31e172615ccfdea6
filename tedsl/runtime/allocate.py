"""Memory for outputs: aligned, and for large ones recycled, so that page faults do not dominate."""

from __future__ import annotations

import collections
import math
import weakref

import numpy as np

ALIGNMENT = 64
LARGE_BYTES = 512 * 1024
"""Below this, ``malloc`` keeps freed memory well enough."""

_PAGE = 4096
_MAX_BLOCKS = 8
_MAX_BYTES = 1024**3

# The latest large blocks, each with a weak reference to the array through which it was lent out.
# A deque's single operations are atomic, so there is no lock for a fork to inherit.
_blocks: collections.deque[tuple[memoryview, weakref.ref[np.ndarray]]] = collections.deque(maxlen=_MAX_BLOCKS)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised C-contiguous array that starts at a multiple of ``ALIGNMENT``."""
    size = math.prod(shape) * dtype.itemsize
    if size >= LARGE_BYTES:
        return np.ndarray(shape, dtype, lease(size))
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def lease(size: int) -> np.ndarray:
    """Return at least ``size`` bytes, which are used again once the array and its views are gone."""
    block = _take_free_block(size)
    if block is None:
        try:
            block = _new_block(size)
        except MemoryError:
            _blocks.clear()
            block = _new_block(size)
    # A view names as its base the first array whose own base is no array. So views keep this alive.
    lent = np.frombuffer(block, np.uint8)
    if len(block) <= _MAX_BYTES:
        _blocks.append((block, weakref.ref(lent)))
    return lent


def _take_free_block(size: int) -> memoryview | None:
    passed = []
    try:
        while True:
            block, lent = _blocks.pop()
            if size <= len(block) <= 2 * size and lent() is None:
                return block
            passed.append((block, lent))
    except IndexError:
        # Make room for the new block by forgetting the oldest ones.
        while passed and size + sum(len(block) for block, _ in passed) > _MAX_BYTES:
            passed.pop()
        return None
    finally:
        _blocks.extend(reversed(passed))


def _new_block(size: int) -> memoryview:
    # NumPy asks for huge pages. Its own large arrays start just after a page boundary; an output
    # that starts on one is never slightly ahead of them modulo 4096, which would stall their loads.
    if size >= 2**62:
        raise MemoryError(f"cannot allocate an output of {size} bytes")
    memory = np.empty(size + _PAGE, np.uint8)
    start = -address(memory) % _PAGE
    return memory.data[start : start + size]
