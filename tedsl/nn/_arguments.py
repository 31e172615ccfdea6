"""Check the arguments that losses share."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Binary, Call, Expr, Has, Read, Reduce
from tedsl.lang.broadcast import broadcast_shape, elementwise
from tedsl.lang.limits import LATE_LIMITS, Limit, required
from tedsl.lang.tensor import ComputeOp, Tensor, same_shape
from tedsl.ops._arguments import as_tensor, shown
from tedsl.ops._shapes import check_stretch


def floats(value: Any, role: str) -> Tensor:
    tensor = as_tensor(value, role)
    if tensor.dtype not in FLOATS:
        raise DTypeError(
            located(
                f"{role} must be floating, but {tensor.name!r} is {tensor.dtype}; "
                'check the order of the arguments, or use .astype("float32")'
            )
        )
    return tensor


def matching(first: Any, second: Any, loss: str) -> tuple[Tensor, Tensor]:
    """Return an input and its target, which must have one shape."""
    first, second = floats(first, f"the input of {loss}"), as_tensor(second, f"the target of {loss}")
    if not same_shape(first.shape, second.shape):
        raise ShapeError(located(f"{shown(first)} and {shown(second)}, but {loss} needs them equal"))
    return first, second


def paired(first: Any, second: Any, loss: str, warn: bool = False) -> tuple[Tensor, Tensor]:
    """Return an input and its target, which may broadcast, with a warning if ``warn``."""
    first, second = floats(first, f"the input of {loss}"), as_tensor(second, f"the target of {loss}")
    shape = broadcast_shape([first, second])
    if warn and not same_shape(first.shape, second.shape):
        message = f"{shown(first)} and {shown(second)}, so {loss} broadcasts them to {shape}; is that meant?"
        warnings.warn_explicit(message, UserWarning, *(user_location() or ("", 0)))
    return first, second


def factor(value: Any, like: Tensor, role: str) -> Any:
    """Return weights that broadcast to ``like``, or the number 1, which costs nothing, if there are none."""
    if value is None or isinstance(value, int | float | Expr):
        return 1 if value is None else value
    weights = as_tensor(value, role)
    check_stretch(weights, like)
    return weights


def option(
    value: Any,
    name: str,
    low: float = -math.inf,
    high: float = math.inf,
    above: bool = False,
    only_ends: bool = False,
) -> Any:
    """Return a number, a run-time scalar or a tensor with no axes, which must lie in the ``Limit``.

    ``jit`` checks its run-time scalars before each call. The kernel checks any other value that only it sees.
    """
    limit = Limit(name, low, high, above, only_ends, user_location())

    def checked(value: Expr) -> Expr:
        number = value if value.dtype in FLOATS else value * 1.0
        return required(limit.holds(number), limit.requirement, value, number)

    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(located(f"{name} must be one number, but {shown(value)}"))
    late = LATE_LIMITS.get()
    if late is not None and isinstance(value, Expr) and not value.has & (Has.READ | Has.AXIS):
        late.append((value, limit))
        return value if value.dtype in FLOATS else value * 1.0
    if isinstance(value, Tensor | Expr):
        return value if low == -math.inf else elementwise(checked, value, name=name)
    if not isinstance(value, int | float | np.integer | np.floating):
        raise DTypeError(located(f"{name} must be a number, not {value!r}"))
    limit.check(value)  # type: ignore[arg-type]
    return float(value)


def probability(element: Expr, role: str, result: Expr) -> Expr:
    """Return ``result``, with a check that ``element`` is from 0 to 1."""
    return required(
        (element >= 0) & (element <= 1), f"{role} must be a probability, from 0 to 1", element, result
    )


def not_negative(element: Expr, role: str, result: Expr) -> Expr:
    """Return ``result``, with a check that ``element`` is not below 0. A NaN passes, and stays NaN."""
    if _is_exponential(element):
        return result
    return required(~(element < 0), f"{role} must be at least 0", element, result)


def _is_exponential(value: Expr, depth: int = 8) -> bool:
    """Whether ``value`` is made of exponentials as a softmax is, and so needs no check of its sign."""
    match value if depth else None:
        case Read(Tensor(ComputeOp() as op, position)):
            return _is_exponential(op.body[position], depth - 1)
        case Binary("+" | "*" | "/", a, b):
            return _is_exponential(a, depth - 1) and _is_exponential(b, depth - 1)
        case Reduce(reducer, (term,)) if reducer.operator == "+":
            return _is_exponential(term, depth - 1)
        case Call("exp" | "sigmoid"):
            return True
    return False


def is_zero(value: Any) -> bool:
    """Whether an option is known now to be 0, so that its term can be left out."""
    return isinstance(value, int | float) and value == 0
