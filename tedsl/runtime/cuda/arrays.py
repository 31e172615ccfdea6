"""Other libraries' arrays in GPU memory: where they lie, which stream they are on, and new ones."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.errors import DTypeError
from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime import dlpack
from tedsl.runtime.arrays import dtype_name, torch_address
from tedsl.runtime.cuda import bindings
from tedsl.runtime.cuda.launcher import Launcher, stream_handle
from tedsl.runtime.cuda.streams import order

_NO_ORDERING = -1


class DeviceView(NamedTuple):
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes. ``None`` is C order."""
    writable: bool = True
    stream: int | None = None
    """A stream whose work on the array must be followed, and must follow ours."""
    owner: Any = None
    """What keeps the memory valid, where the array itself does not."""


def item_bytes(view: DeviceView) -> int:
    return numpy_dtype(view.dtype).itemsize


def total_bytes(view: DeviceView) -> int:
    return math.prod(view.shape) * item_bytes(view)


def address_span(view: DeviceView) -> tuple[int, int]:
    """Return the lowest address of any element, and the one past the highest."""
    if view.strides is None:
        return view.address, view.address + total_bytes(view)
    reaches = [(extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return view.address + low, view.address + high + item_bytes(view)


def _strides_unless_contiguous(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> Any:
    if not strides or 0 in shape:
        return None
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != item:
            return tuple(strides)
        item *= extent
    return None


class DeviceArray:
    """An output in GPU memory, for inputs whose library tedsl cannot allocate in.

    Any library takes it without a copy, through DLPack or ``__cuda_array_interface__``.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, launcher: Launcher, stream: Any) -> None:
        self.shape, self.dtype = shape, numpy_dtype(dtype)
        self._launcher, self._stream = launcher, launcher.lasting_stream(stream)
        self._owner, self._address = launcher.allocate(math.prod(shape) * self.dtype.itemsize, self._stream)

    @property
    def stream(self) -> int:
        """The handle of a stream that follows all work on the array, and lives as long as it does."""
        return int(stream_handle(self._stream) or bindings.LEGACY_STREAM)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self._address if math.prod(self.shape) else 0, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": self.stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE, self._launcher.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted == dlpack.HOST and copy is not False:
            return dlpack.host_capsule(self._on_host(), max_version)
        if copy or wanted != self.__dlpack_device__():
            raise BufferError("a DeviceArray can only be shared where it is, or copied to the host")
        consumer = stream_handle(stream or 0)
        if stream != _NO_ORDERING and consumer != stream_handle(self.stream):
            with self._launcher.activate():
                order(self.stream, consumer)
        return dlpack.device_capsule(self, self._address, self.dtype, self.shape, wanted, max_version)

    def _on_host(self) -> np.ndarray:
        launcher, array = self._launcher, np.empty(self.shape, self.dtype)
        stream = launcher.adopt_stream(self._stream)
        with launcher.activate():
            if array.size:
                launcher.download(array.reshape(-1).view(np.uint8), self._address, stream)
            launcher.wait_for(launcher.record(stream))
        return array

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on GPU {self._launcher.device}>"


class Library:
    """How to use one library's arrays. This base serves any with ``__cuda_array_interface__``."""

    name = "another library"
    orders_memory = False
    """Whether it has a current stream, and never gives away memory that work on that stream still uses."""

    def device(self, value: Any) -> int | None:
        address = value.__cuda_array_interface__["data"][0]
        return bindings.device_holding(address) if address else None

    def stream(self, value: Any) -> int | None:
        """Return the stream on which to work with ``value``, if it has a wish."""
        handle: int | None = value.__cuda_array_interface__.get("stream")
        return handle

    def layout_key(self, value: Any) -> tuple[Any, ...] | None:
        """Return the class, device, dtype and shape of a contiguous array, or else ``None``.

        Only a library that ``orders_memory`` answers, and then ``address`` tells all the rest of ``view``.
        """
        return None

    def address(self, value: Any) -> int:
        return self.view(value, 0).address

    def view(self, value: Any, stream: int) -> DeviceView:
        interface = value.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError("it has a mask, which would be ignored")
        dtype = np.dtype(interface["typestr"])
        if not dtype.isnative:
            raise TypeError("its bytes are in the other order")
        # The interface has no code for bfloat16, and gives it as two untyped bytes.
        is_bfloat = dtype.kind == "V" and str(getattr(value, "dtype", "")) == "bfloat16"
        address, read_only = interface["data"]
        shape = tuple(map(int, interface["shape"]))
        strides = _strides_unless_contiguous(shape, interface.get("strides"), dtype.itemsize)
        name = "bfloat16" if is_bfloat else dtype_name(dtype)
        return DeviceView(address, name, shape, strides, not read_only, interface.get("stream"))

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, launcher: Launcher, stream: Any) -> Any:
        """Return a new array, and its address."""
        array = DeviceArray(shape, dtype, launcher, stream)
        return array, array._address

    def finish(self, like: Any, array: Any) -> Any:
        """Return what ``empty`` gave as the caller should see it, now that its work has been launched."""
        namespace = getattr(like, "__array_namespace__", None)
        return namespace().from_dlpack(array) if namespace and isinstance(array, DeviceArray) else array


class _DLPack(Library):
    def device(self, value: Any) -> int | None:
        kind, number = value.__dlpack_device__()
        return int(number) if kind == dlpack.CUDA_DEVICE else None  # Managed memory always says 0.

    def stream(self, value: Any) -> None:
        return None

    def view(self, value: Any, stream: int) -> DeviceView:
        # The producer orders its own work before that stream's. It calls the default stream 1.
        try:
            capsule = value.__dlpack__(stream=stream or 1, max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__(stream=stream or 1)
        tensor, writable = dlpack.open_capsule(capsule)
        item, shape = tensor.bits // 8, tuple(tensor.shape[: tensor.ndim] if tensor.ndim else ())
        strides = [stride * item for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
        writable &= not isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
        layout = _strides_unless_contiguous(shape, strides, item)
        return DeviceView(
            tensor.data + tensor.byte_offset, tensor.dtype, shape, layout, writable, None, capsule
        )


class _PyTorch(Library):
    name, orders_memory = "PyTorch", True

    def device(self, value: Any) -> int:
        return int(value.get_device())

    def stream(self, value: Any) -> int:
        # torch.cuda.current_stream takes microseconds to wrap this handle in an object.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(value.get_device()))

    def layout_key(self, value: Any) -> tuple[Any, ...] | None:
        try:
            if value.is_contiguous() and not value.is_neg():
                return type(value), value.device, value.dtype, value.shape
        except RuntimeError:  # It is sparse or nested.
            pass
        return None

    def address(self, value: Any) -> int:
        return torch_address(value)

    def view(self, value: Any, stream: int) -> DeviceView:
        resolved = value.resolve_neg() if value.is_neg() else None
        tensor = value if resolved is None else resolved
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        dtype = str(tensor.dtype).removeprefix("torch.")
        return DeviceView(
            torch_address(tensor), dtype, tuple(tensor.shape), strides, tensor is value, None, resolved
        )

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, launcher: Launcher, stream: Any) -> Any:
        tensor = like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
        return tensor, tensor.data_ptr()


class _CuPy(Library):
    name, orders_memory = "CuPy", True

    def device(self, value: Any) -> int:
        return int(value.device.id)

    def stream(self, value: Any) -> int:
        with value.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def layout_key(self, value: Any) -> tuple[Any, ...] | None:
        return (type(value), value.device.id, value.dtype, value.shape) if value.flags.c_contiguous else None

    def address(self, value: Any) -> int:
        return int(value.data.ptr)

    def view(self, value: Any, stream: int) -> DeviceView:
        return super().view(value, stream)._replace(stream=None)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, launcher: Launcher, stream: Any) -> Any:
        with like.device:
            array = sys.modules["cupy"].empty(shape, numpy_dtype(dtype))
        return array, array.data.ptr


class _PyCuda(Library):
    name = "PyCUDA"

    def device(self, value: Any) -> None:
        return None  # A GPUArray belongs to PyCUDA's current context.

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, launcher: Launcher, stream: Any) -> Any:
        array = sys.modules["pycuda.gpuarray"].GPUArray(shape, numpy_dtype(dtype), like.allocator)
        return array, array.__cuda_array_interface__["data"][0]


PYCUDA = _PyCuda()
_KNOWN = (
    ("torch", "Tensor", _PyTorch()),
    ("cupy", "ndarray", _CuPy()),
    ("pycuda.gpuarray", "GPUArray", PYCUDA),
)
_DLPACK, _INTERFACE = _DLPack(), Library()


def library_of(value: Any) -> Library:
    """Return the library of an array that is in GPU memory."""
    for module, name, library in _KNOWN:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return library
    return _DLPACK if hasattr(value, "__dlpack__") and not isinstance(value, DeviceArray) else _INTERFACE


def device_view(value: Any, library: Library, stream: int, label: str) -> DeviceView:
    try:
        view = library.view(value, stream)
        if not view.address and 0 not in view.shape:
            raise ValueError("it has elements, but no memory")
        return view
    except (TypeError, ValueError, LookupError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{label} cannot be read as an array in GPU memory: {error}") from error
