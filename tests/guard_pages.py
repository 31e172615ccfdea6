"""Arrays that touch a page which may be neither read nor written, so that a stray access is fatal."""

import ctypes
import mmap

import numpy as np

_PAINT = 0xA5
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Guarded:
    """``array`` is a copy of ``values`` at the very start or end of its pages. The rest is painted."""

    def __init__(self, values, at_end):
        page = mmap.PAGESIZE
        room = max(-(-values.nbytes // page), 1) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for offset in 0, page + room:
            if _libc.mprotect(memory.ctypes.data + offset, page, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
        usable = memory[page : page + room]
        usable[:] = _PAINT
        spare = room - values.nbytes
        self._margin = usable[:spare] if at_end else usable[values.nbytes :]
        own = usable[spare:] if at_end else usable[: values.nbytes]
        self.array = own.view(values.dtype).reshape(values.shape)
        self.array[...] = values

    def is_intact(self):
        """Whether nothing was written on the side that has no guard page next to it."""
        return bool((self._margin == _PAINT).all())
