"""The emulator's global memory, which knows what has been written."""

from __future__ import annotations

import numpy as np

from tedsl.codegen.cuda.program import WORKSPACE_ALIGNMENT
from tedsl.runtime.cuda.emulator import core

# An access this near a buffer cannot land in another one. The pages between are never touched.
_GUARD_BYTES = 1 << 16


class Memory:
    """One buffer of emulated device memory, aligned as the driver aligns allocations."""

    def __init__(self, name: str, size: int, item: int, contents: np.ndarray | None, writable: bool) -> None:
        whole = np.empty(size + 2 * _GUARD_BYTES + WORKSPACE_ALIGNMENT, np.uint8)
        start = _GUARD_BYTES + -whole.ctypes.data % WORKSPACE_ALIGNMENT
        self.data = whole[start : start + size]
        self.address = whole.ctypes.data + start
        self.written = np.zeros(size // item + 1, np.uint8) if contents is None else None
        if contents is not None:
            self.view(contents)[...] = contents
        flags = None if self.written is None else self.written.ctypes.data
        self.buffer = core.Buffer(name.encode(errors="replace"), self.address, size, item, writable, flags)

    def view(self, like: np.ndarray) -> np.ndarray:
        return self.data.view(like.dtype).reshape(like.shape)

    def copy_to(self, array: np.ndarray) -> None:
        """Give ``array`` what kernels stored here, and leave the rest of it alone."""
        stored = True if self.written is None else self.written[:-1].view(bool).reshape(array.shape)
        np.copyto(array, self.view(array), where=stored)

    def forget(self, start: int, size: int) -> None:
        """Make ``size`` bytes unwritten again."""
        if self.written is not None:
            item = self.buffer.item_bytes
            self.written[start // item : -(-(start + size) // item)] = 0
