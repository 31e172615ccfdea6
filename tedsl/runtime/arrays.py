"""Other libraries' arrays in host memory, seen as NumPy arrays without a copy, and back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, TargetError
from tedsl.ir.dtypes import numpy_dtype

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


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
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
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


def _from_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_neg():
        resolved = _from_torch(tensor.resolve_neg())
        resolved.flags.writeable = False  # It is a copy: the tensor would not see a write.
        return resolved
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(numpy_dtype("bfloat16"))
    return np.asarray(tensor.numpy())


def _to_torch(array: np.ndarray) -> Any:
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
