"""Operators on single elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tedsl import ops
from tedsl.autodiff import stop_gradient
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, INTEGERS, integer_range
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.tensor import Tensor
from tedsl.torch.backend.operators.table import (
    Masking,
    Result,
    converted,
    dtype_name,
    lowers,
    require,
    widened,
    working,
)

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor "
    "lgamma log log10 log1p log2 logaddexp maximum minimum reciprocal relu round rsqrt sigmoid silu sin sinh "
    "sqrt tan tanh trunc"
)

pointwise = functools.partial(lowers, masking=Masking.ELEMENTWISE)


def _cast(out: Result, *operands: Any) -> list[Any]:
    return [converted(each, working(out.dtype)) for each in operands]


def _arithmetic(names: str, formula: Callable[..., Any]) -> None:
    """Register a formula of operands that have all been converted to the working type."""

    def lower(out: Result, *args: Any, **kwargs: Any) -> Any:
        return formula(*_cast(out, *args), **dict(zip(kwargs, _cast(out, *kwargs.values()), strict=True)))

    pointwise(names)(lower)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha is None else ops.multiply(alpha, x)


def _sign(x: Tensor) -> Tensor:
    """NaN has the sign 0. The gradient is zeros, and not absent."""
    return ops.sign(ops.where(x == x, x, 0))


def _softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


def _lerp(start: Any, end: Any, weight: Any) -> Tensor:
    return ops.where(
        ops.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


def _xlog1py(x: Any, y: Any) -> Tensor:
    return ops.where(ops.equal(x, 0) & (ops.less_equal(y, -1) | ops.isinf(y)), 0, x * ops.log1p(y))


def _hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


for _name in _SAME_NAMES.split():
    _arithmetic(_name, getattr(ops, _name))
for _name in "erfcx", "i0e", "i1e", "log_ndtr":
    _arithmetic(f"special_{_name}", getattr(ops, _name))

_arithmetic("add.Tensor,Scalar", lambda x, y, alpha=None: ops.add(x, _scaled(y, alpha)))
_arithmetic("sub.Tensor,Scalar", lambda x, y, alpha=None: ops.subtract(x, _scaled(y, alpha)))
_arithmetic("rsub.Tensor,Scalar", lambda x, y, alpha=None: ops.subtract(y, _scaled(x, alpha)))
_arithmetic("mul.Tensor,Scalar", ops.multiply)
_arithmetic("div.Tensor,Scalar", ops.divide)
_arithmetic("neg", ops.negative)
_arithmetic("sign sgn", _sign)
_arithmetic("addcmul", lambda x, a, b, value=None: x + _scaled(a, value) * b)
_arithmetic("addcdiv", lambda x, a, b, value=None: x + _scaled(a, value) / b)
_arithmetic("lerp.Tensor,Scalar", _lerp)
_arithmetic("xlogy.Tensor,Scalar_Self,Scalar_Other", ops.xlogy)
_arithmetic("special_xlog1py.default,self_scalar,other_scalar", _xlog1py)
_arithmetic("softplus", _softplus)
_arithmetic("mish", lambda x: x * ops.tanh(ops.softplus(x)))
_arithmetic("elu", _elu)
_arithmetic("leaky_relu", lambda x, slope=0.01: ops.where(x > 0, x, x * slope))
_arithmetic("threshold", lambda x, threshold, value: ops.where(x <= threshold, value, x))
_arithmetic("hardtanh", _hardtanh)
_arithmetic("hardsigmoid", lambda x: _hardtanh(x, -3, 3) / 6 + 0.5)
_arithmetic("hardswish", lambda x: x * (_hardtanh(x, -3, 3) / 6 + 0.5))
_arithmetic("hardshrink", lambda x, limit=0.5: ops.where(ops.abs(x) <= limit, 0, x))
_arithmetic("_prelu_kernel", lambda x, weight: ops.where(x > 0, x, x * weight))
_arithmetic("fmax", lambda x, y: ops.where((x >= y) | (y != y), x, y))
_arithmetic("fmin", lambda x, y: ops.where((x <= y) | (y != y), x, y))
_arithmetic("frac", lambda x: x - ops.trunc(x))
_arithmetic("deg2rad", lambda x: x * (math.pi / 180))
_arithmetic("rad2deg", lambda x: x * (180 / math.pi))
_arithmetic("log_sigmoid_forward", lambda x: (ops.log_sigmoid(x), None))


@pointwise("gelu")
def _gelu(out: Result, x: Tensor, approximate: str = "none") -> Tensor:
    return ops.gelu(widened(x), approximate)


@pointwise("polygamma")
def _polygamma(out: Result, n: int, x: Tensor) -> Tensor:
    return ops.polygamma(n, *_cast(out, x))


@pointwise("logit")
def _logit(out: Result, x: Tensor, eps: Any = None) -> Tensor:
    require(eps is None or 0 <= eps < 0.5, "its limits cross")
    return ops.logit(_cast(out, x)[0], eps)


@pointwise("nan_to_num")
def _nan_to_num(out: Result, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    return ops.nan_to_num(x, nan, posinf, neginf)


@pointwise("pow.Tensor_Tensor,Tensor_Scalar,Scalar")
def _pow(out: Result, base: Any, exponent: Any) -> Tensor:
    is_number = isinstance(exponent, int | float)
    require(
        out.dtype in FLOATS or (is_number and exponent >= 0), "it may take a negative power of an integer"
    )
    if is_number and exponent in (0.5, -0.5):
        return (ops.sqrt if exponent > 0 else ops.rsqrt)(*_cast(out, base))
    return ops.power(*_cast(out, base), exponent if is_number else _cast(out, exponent)[0])


def _divided(out: Result, x: Any, y: Any, formula: Callable[[Any, Any], Any]) -> Tensor:
    require(out.dtype in INTEGERS, "its rounding of a quotient of floats is PyTorch's own")
    if not (isinstance(y, int) and y):
        out.checks.append(ops.not_equal(y if isinstance(y, Tensor) else ops.full((), y), 0))
    return formula(*_cast(out, x, y))


@pointwise("div.Tensor_mode,Scalar_mode")
def _div(out: Result, x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.divide(*_cast(out, x, y))
    truncates = rounding_mode == "trunc"
    return _divided(out, x, y, lambda x, y: (x - ops.fmod(x, y) if truncates else x) // y)


pointwise("floor_divide")(lambda out, x, y: _divided(out, x, y, ops.floor_divide))
pointwise("remainder.Tensor,Scalar")(lambda out, x, y: _divided(out, x, y, ops.remainder))
pointwise("fmod.Tensor,Scalar")(lambda out, x, y: _divided(out, x, y, ops.fmod))


@functools.cache
def _slope_at_limit(name: str, side: str, is_tensor: bool) -> float:
    """Ask the installed PyTorch, since its versions differ."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, device="cpu", requires_grad=True)
        limit = torch.zeros(1, device="cpu") if is_tensor else 0.0
        return float(torch.autograd.grad(getattr(torch, name)(x, **{side: limit}), x)[0])


def _limited(out: Result, x: Any, limit: Any, name: str, side: str) -> Tensor:
    if limit is None:
        return x
    slope = _slope_at_limit(name, side, isinstance(limit, Tensor))
    x, limit = _cast(out, x, converted(limit, out.dtype))
    if slope == 0.5:
        return (ops.maximum if side == "min" else ops.minimum)(x, limit)

    def formula(x: Expr, limit: Expr, constant: Expr) -> Expr:
        low, high = (limit, x) if side == "min" else (x, limit)
        otherwise = fold.select(low == high, constant, fold.const(math.nan, x.dtype))
        return fold.select(low <= high if slope else low < high, x, fold.select(high < low, limit, otherwise))

    return elementwise(formula, x, limit, stop_gradient(limit), name="clamp")


@pointwise("clamp.default,Tensor")
def _clamp(out: Result, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None and max is not None:
        require(not isinstance(min, Tensor), "its limits may cross, where PyTorch has a gradient of its own")
    return _limited(out, _limited(out, x, min, "clamp", "min"), max, "clamp", "max")


pointwise("clamp_min.default,Tensor")(lambda out, x, min: _limited(out, x, min, "clamp_min", "min"))
pointwise("clamp_max.default,Tensor")(lambda out, x, max: _limited(out, x, max, "clamp_max", "max"))


def _common_dtype(*operands: Any) -> str:
    """Return ``torch.result_type``, in which a tensor with no axes ranks between the others and numbers."""

    def example(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty((1,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype), device="meta")
        return (1.0 if x.dtype in FLOATS else 1) if isinstance(x, Expr) else x

    with _disable_current_modes():
        return dtype_name(torch.result_type(*map(example, operands)))


def _comparison(name: str, formula: Callable[[Any, Any], Any]) -> None:
    def lower(out: Result, x: Tensor, y: Any) -> Tensor:
        dtype = _common_dtype(x, y)
        if isinstance(y, int) and dtype in INTEGERS:
            low, high = integer_range(dtype)
            require(low <= y <= high, f"it compares {dtype} with {y}")
        return formula(*(converted(converted(each, dtype), working(dtype)) for each in (x, y)))

    pointwise(f"{name}.Tensor,Scalar")(lower)


for _name, _own in zip(
    ("eq", "ne", "lt", "le", "gt", "ge"),
    (ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal),
    strict=True,
):
    _comparison(_name, _own)


def _bitwise(name: str) -> None:
    formula = getattr(ops, f"bitwise_{name}")
    pointwise(f"bitwise_{name}.Tensor,Scalar")(
        lambda out, x, y: formula(converted(x, out.dtype), converted(y, out.dtype))
    )
    pointwise(f"logical_{name}")(lambda out, x, y: formula(converted(x, BOOL), converted(y, BOOL)))


for _name in "and", "or", "xor":
    _bitwise(_name)

pointwise("bitwise_not")(lambda out, x: ops.invert(x))
pointwise("logical_not")(lambda out, x: ops.logical_not(x))
pointwise("isnan")(lambda out, x: x != x)
pointwise("isinf")(lambda out, x: ops.isinf(x) if x.dtype in FLOATS else False)


@pointwise("where.self")
def _where(out: Result, condition: Tensor, x: Any, y: Any) -> Tensor:
    return ops.where(converted(condition, BOOL), converted(x, out.dtype), converted(y, out.dtype))


pointwise("masked_fill.Scalar,Tensor")(lambda out, x, mask, value: _where(out, mask, value, x))
pointwise("_to_copy clone")(lambda out, x, **options: x)


@pointwise("copy fill.Tensor,Scalar")
def _overwritten(out: Result, x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    """The old contents get a gradient of zeros, as in PyTorch."""
    new = converted(source, out.dtype)
    return ops.where(ops.full(out.shape, True), new, x)


pointwise("zero")(lambda out, x: _overwritten(out, x, 0))
pointwise("zeros_like new_zeros zeros")(lambda out, *args, **options: 0)
pointwise("ones_like new_ones ones")(lambda out, *args, **options: 1)
pointwise("full_like new_full full scalar_tensor")(lambda out, *args, **options: args[-1])
# Any contents will do, and these fold away when they are overwritten.
pointwise("empty_like new_empty empty.memory_format")(lambda out, *args, **options: 0)
