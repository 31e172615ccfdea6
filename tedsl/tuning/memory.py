"""Move the example arrays to where a kernel reads them, and its results back."""

from __future__ import annotations

from typing import Any

import numpy as np

from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime import allocate
from tedsl.runtime.arrays import host_view, is_on_gpu

_PAGE = 4096


def on_host(value: Any) -> np.ndarray:
    """Return the values of any library's array. One in GPU memory is copied."""
    if not is_on_gpu(value):
        return host_view(value, "an example array")
    from tedsl.runtime.cuda.arrays import PYCUDA, address_span, device_view, library_of
    from tedsl.runtime.cuda.bindings import bindings_launcher
    from tedsl.runtime.cuda.pycuda_launcher import pycuda_launcher

    library = library_of(value)
    launcher = pycuda_launcher(None) if library is PYCUDA else bindings_launcher(library.device(value))
    with launcher.activate():
        view = device_view(value, library, 0, "an example array")
        dtype = numpy_dtype(view.dtype)
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        low, high = address_span(view)
        span = np.empty(high - low, np.uint8)
        launcher.wait_for_device()
        launcher.download(span, low, launcher.adopt_stream(0))
        launcher.wait_for_device()
    return np.ndarray(view.shape, dtype, span, view.address - low, view.strides)


def page_offset(array: np.ndarray) -> int:
    offset = allocate.address(array) % _PAGE
    return offset - offset % array.itemsize


def host_copy(array: np.ndarray, offset: int = 0) -> np.ndarray:
    """Return a copy in C order that starts ``offset`` bytes into a page: alignment changes what is fast."""
    block = np.empty(array.nbytes + _PAGE, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, block, (offset - allocate.address(block)) % _PAGE)
    copy[...] = array
    return copy


def device_copy(array: np.ndarray) -> Any:
    from tedsl.runtime.cuda.arrays import DeviceArray
    from tedsl.runtime.cuda.bindings import bindings_launcher

    launcher = bindings_launcher(None)
    with launcher.activate():
        stream = launcher.adopt_stream(0)
        copy = DeviceArray(array.shape, array.dtype.name, launcher, stream)
        if array.size:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            launcher.upload(copy.__cuda_array_interface__["data"][0], data, stream)
            launcher.wait_for_device()
    return copy
