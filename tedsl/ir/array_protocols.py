"""What a tensor or an expression answers when NumPy or PyTorch is asked to compute with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, located

# NumPy turns `array + tensor` into a call of `add`, and does not offer it to the tensor's `__radd__`.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "floor_divide": "rfloordiv",
    "remainder": "rmod", "power": "rpow", "matmul": "rmatmul", "bitwise_and": "rand", "bitwise_or": "ror",
    "bitwise_xor": "rxor", "left_shift": "rlshift", "right_shift": "rrshift", "less": "gt", "greater": "lt",
    "less_equal": "ge", "greater_equal": "le", "equal": "eq", "not_equal": "ne",
}  # fmt: skip


class RefusesOtherLibraries:
    """Points to ``tedsl.ops``, where the other library would complain about its own internals."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.__name__ in _REFLECTED and inputs[1] is self:
            # To compare a scalar of its own, NumPy first makes it an array with no axes.
            other = inputs[0][()] if isinstance(inputs[0], np.ndarray) else inputs[0]
            result = getattr(self, f"__{_REFLECTED[ufunc.__name__]}__")(other)
            if result is not NotImplemented:
                return result
        raise _refusal("NumPy", ufunc)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function.__wrapped__(*args, **keywords)
        raise _refusal("NumPy", function)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> Any:
        raise _refusal("PyTorch", function)


def _refusal(library: str, function: Any) -> DTypeError:
    return DTypeError(
        located(
            f"{library}'s {function.__name__} cannot take a tedsl tensor or scalar, which has a value only "
            "when the kernel runs. Use the functions of tedsl.ops and tedsl.nn"
        )
    )
