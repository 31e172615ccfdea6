"""Arrays in the fake driver's memory, standing in for libraries that cannot work without a GPU."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np

from tedsl.runtime.dlpack import open_capsule
from tests.runtime.cuda.fake_driver import install

DRIVER = install()


def on_device(array, device=0, offset=0):
    """Return a NumPy copy of ``array`` in memory that the driver takes for a device's."""
    block = DRIVER.allocate(offset + array.nbytes or 1, device)
    copy = block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read(array):
    """Return what a device array holds now. Nothing is waited for."""
    interface = array.__cuda_array_interface__
    if 0 in interface["shape"]:
        return np.empty(interface["shape"], interface["typestr"])
    return np.array(SimpleNamespace(__array_interface__=interface))


class Interface:
    """An array with only ``__cuda_array_interface__``."""

    def __init__(self, array, stream=None):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__ | {"stream": stream}


class Exporter:
    """An array with only DLPack."""

    def __init__(self, array, device=(2, 0)):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, **options):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**options)
        open_capsule(capsule)[0].device_type = 2
        return capsule


def install_cupy(monkeypatch, stream):
    """Give the little of CuPy's documented interface that tedsl uses, and return its array class."""

    class Device(contextlib.nullcontext):
        id = 0

    class Array(Interface):
        device = Device()

        def __init__(self, array):
            super().__init__(array)
            self.dtype, self.shape, self.flags = array.dtype, array.shape, array.flags

        @property
        def data(self):
            return SimpleNamespace(ptr=self.array.ctypes.data)

    cupy = SimpleNamespace(
        ndarray=Array,
        empty=lambda shape, dtype: Array(on_device(np.empty(shape, dtype))),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=stream)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return Array


def install_torch(monkeypatch, stream):
    """Return a function that makes real tensors, which claim to be on the GPU."""
    import torch

    class OnGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

        def new_empty(self, shape, dtype):
            return tensor(np.empty(shape, str(dtype).removeprefix("torch.")))

    def tensor(array, offset=0):
        return torch.from_numpy(on_device(array, offset=offset)).as_subclass(OnGpu)

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: stream, raising=False)
    return tensor
