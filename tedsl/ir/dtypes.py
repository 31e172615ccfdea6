"""Element types, which are plain strings, and the rules that combine them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, located

BOOL = "bool"
INDEX = "int64"

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)

BITS = {BOOL: 8} | {name: int(name.lstrip("bfloatuin")) for name in (*FLOATS, *INTEGERS)}


def parse_dtype(dtype: Any) -> str:
    """Return tedsl's name for a string, or for a NumPy, PyTorch or Python type."""
    if isinstance(dtype, str) and dtype in BITS:
        return str(dtype)
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            name = "None" if dtype is None else np.dtype(dtype).name
        except (TypeError, ValueError):
            name = str(dtype)
    if name not in BITS:
        raise DTypeError(located(f"unknown dtype {name!r}; use one of {', '.join(BITS)}"))
    return name


class DTypeName(str):
    """A tensor's dtype as users get it, for which ``x.dtype == np.float32`` is not silently false."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        if type(other).__module__ == "torch":
            return str(other) == f"torch.{self}"
        return isinstance(other, type | np.dtype) and np.dtype(other).name == str(self)

    def __ne__(self, other: object) -> bool:
        return not self == other


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype)


def byte_size(dtype: str) -> int:
    return BITS[dtype] // 8


def working_dtype(dtype: str) -> str:
    """Return the type that arithmetic on ``dtype`` is carried out in."""
    return "float32" if dtype in HALVES else dtype


@functools.cache
def integer_range(dtype: str) -> tuple[int, int]:
    """Return the least and the greatest value of an integer or boolean type."""
    if dtype == BOOL:
        return 0, 1
    bits = BITS[dtype]
    return (0, 2**bits - 1) if dtype in UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def promote(left: str, right: str) -> str:
    """Return the type of a result, by PyTorch's rules: an integer never widens a float."""
    if left == right or right == BOOL:
        return left
    if left == BOOL:
        return right
    if (left in FLOATS) != (right in FLOATS):
        return left if left in FLOATS else right
    if left in HALVES and right in HALVES:
        return "float32"
    if (left in UNSIGNED) == (right in UNSIGNED):
        return left if BITS[left] > BITS[right] else right
    unsigned, signed = (left, right) if left in UNSIGNED else (right, left)
    if unsigned == "uint64":
        raise DTypeError(located(f"no integer type holds both uint64 and {signed}; convert one with astype"))
    return f"int{max(BITS[signed], 2 * BITS[unsigned])}"
