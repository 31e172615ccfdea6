"""Other libraries' arrays in host memory, seen as NumPy arrays without a copy, and back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, TargetError
from tedsl.ir.dtypes import numpy_dtype

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNUSED_ADDRESS = 64


@functools.lru_cache(maxsize=128)
def dtype_name(dtype: np.dtype) -> str:
    """``dtype.name``, which NumPy takes microseconds to work out."""
    return dtype.name


def is_array(value: object) -> bool:
    """Tell whether ``value`` is an array of some library, wherever its memory is."""
    if isinstance(value, (np.ndarray, np.generic)):
        return True
    if isinstance(value, (int, float, str, bytes, tuple, list, dict, type)) or value is None:
        return False
    if any(hasattr(type(value), name) for name in ("__dlpack__", "__cuda_array_interface__")):
        return True
    if hasattr(value, "__array_interface__") or hasattr(value, "__cuda_array_interface__"):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, (np.ndarray, float, int)):
        return False
    if _is_instance(value, "torch", "Tensor"):
        return bool(value.is_cuda)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def is_foreign(value: Any) -> bool:
    """Tell whether ``value`` is an array of PyTorch or JAX in host memory."""
    if type(value) is np.ndarray:
        return False
    is_known = _is_instance(value, "torch", "Tensor") or _is_instance(value, "jax", "Array")
    return is_known and not is_on_gpu(value)


def host_view(value: Any, label: str) -> np.ndarray:
    """Return a NumPy array over the memory of ``value``. Errors call it ``label``."""
    if type(value) is np.ndarray:
        return value
    if _is_instance(value, "numpy.ma", "MaskedArray"):
        raise DTypeError(f"{label} is a masked array, whose mask would be ignored; pass its .filled(...)")
    if is_on_gpu(value):
        raise TargetError(
            f'{label} is in GPU memory, but the kernel runs on the CPU; build it for the target "cuda", '
            "or copy the array to the host"
        )
    try:
        if _is_instance(value, "torch", "Tensor"):
            return _from_torch(value)
        if isinstance(value, (np.ndarray, np.generic)) or _is_instance(value, "jax", "Array"):
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        if hasattr(value, "__array_interface__"):
            return np.asarray(value)
        if is_array(value) or isinstance(value, bytes):
            return np.asarray(memoryview(value))
    except (TypeError, ValueError, AttributeError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{label} cannot be read as an array in host memory: {error}") from error
    raise DTypeError(
        f"{label} must be an array (NumPy, PyTorch, JAX, DLPack or a buffer), not {type(value).__name__}; "
        "convert it with numpy.asarray"
    )


def output_wrapper(values: Iterable[Any]) -> Callable[[np.ndarray], Any] | None:
    """Return what turns a NumPy array into one of the first other library among ``values``."""
    for value in values:
        if isinstance(value, (np.ndarray, np.generic, float, int)):
            continue
        if _is_instance(value, "torch", "Tensor"):
            return _to_torch
        if _is_instance(value, "jax", "Array"):
            return functools.partial(sys.modules["jax"].device_put, device=value.device)
        if hasattr(value, "__array_namespace__") and hasattr(value, "__dlpack__"):
            from_dlpack: Callable[[np.ndarray], Any] = value.__array_namespace__().from_dlpack
            return from_dlpack
    return None


def note_written(value: Any) -> None:
    """Tell autograd that a tensor has changed, so that it refuses a gradient from the old values."""
    if _is_instance(value, "torch", "Tensor"):
        sys.modules["torch"].autograd.graph.increment_version(value)


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test against a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def torch_address(tensor: Any) -> int:
    """Return where a tensor's first element lies, unless it has elements and no memory for them."""
    address: int = tensor.data_ptr()
    if address in (0, tensor.storage_offset() * tensor.itemsize) and tensor.numel():
        raise ValueError("it has no memory: its storage was freed, or it only wraps other tensors")
    return address


class _Memory:
    """What NumPy needs to view a tensor's memory, and to keep it alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def is_torch_tensor(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def allocation_of(array: np.ndarray) -> tuple[int, int]:
    """Return the addresses between which the memory that ``array`` views is known to exist."""
    low, high = np.lib.array_utils.byte_bounds(array)
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None:
        owner, array = base, base if isinstance(base, np.ndarray) else array
    start, end = np.lib.array_utils.byte_bounds(array)
    if type(owner) is _Memory and is_torch_tensor(owner.owner):
        storage = owner.owner.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return (start, end) if start <= low and high <= end else (low, high)


def contiguous_at(address: int, shape: Sequence[int], owner: np.ndarray) -> np.ndarray:
    """Return a read-only array of ``owner``'s dtype, in the allocation that ``owner`` keeps alive."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"V{owner.itemsize}",
        "shape": tuple(shape),
    }
    return np.asarray(_Memory(owner, interface)).view(owner.dtype)


def _from_torch(tensor: Any) -> np.ndarray:
    """``Tensor.numpy`` would forbid resizing the storage for good, and that is how FSDP frees a weight."""
    if not tensor.is_cpu:
        raise ValueError(f"it is on the device {tensor.device}")
    if tensor.layout is not sys.modules["torch"].strided:
        raise ValueError(f"its layout is {tensor.layout}; make it dense")
    is_copy = tensor.is_neg()  # The caller's tensor would not see a write.
    if is_copy:
        tensor = tensor.detach().resolve_neg()
    dtype, code = _torch_dtype(tensor.dtype)
    interface = {
        "version": 3,
        # An empty tensor may be at address 0, which earlier releases of NumPy take for a scalar.
        "data": (torch_address(tensor) or _UNUSED_ADDRESS, is_copy),
        "typestr": code,
        "shape": tensor.shape,
        "strides": None if tensor.is_contiguous() else tuple(n * dtype.itemsize for n in tensor.stride()),
    }
    array = np.asarray(_Memory(tensor, interface))
    return array if array.dtype is dtype else array.view(dtype)


@functools.cache
def _torch_dtype(dtype: Any) -> tuple[np.dtype, str]:
    name = str(dtype).removeprefix("torch.")
    found = numpy_dtype(name) if name == "bfloat16" else np.dtype(name)
    # The array interface has no codes for the types that ml_dtypes adds.
    return found, found.str if found.isbuiltin == 1 else f"V{found.itemsize}"


def _to_torch(array: np.ndarray) -> Any:
    memory = array.base.base if type(array.base) is np.ndarray else array.base
    if type(memory) is _Memory:  # A donated tensor. A view of it would dangle once its storage was resized.
        return memory.owner.detach()
    torch = sys.modules["torch"]
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_dlpack(value: Any) -> np.ndarray:
    if value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        raise BufferError(f"it is on DLPack device type {int(value.__dlpack_device__()[0])}")
    exporter = _Relabelling(value)
    array = np.from_dlpack(exporter)
    return array.view(numpy_dtype("bfloat16")) if exporter.was_bfloat else array


class _Relabelling:
    """A DLPack exporter that presents bfloat16, which NumPy does not import, as uint16."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.was_bfloat = False

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        from tedsl.runtime.dlpack import TYPE_CODES, open_capsule

        capsule = self._value.__dlpack__(**options)
        tensor, _ = open_capsule(capsule)
        if tensor.dtype == "bfloat16":
            tensor.code = TYPE_CODES["uint"]
            self.was_bfloat = True
        return capsule
