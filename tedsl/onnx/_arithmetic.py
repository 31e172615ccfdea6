"""Converters for elementwise operators, reductions, products and losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tedsl import nn, ops
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.broadcast import elementwise
from tedsl.lang.tensor import Tensor
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._node import Converter, Node, dtype_of
from tedsl.ops._arguments import one_axis, several_axes
from tedsl.ops._reductions import reduce_over

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log "
    "Log1p MatMul Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh Where"
)
_DIRECT: dict[str, Callable[..., Any]] = {name: getattr(ops, name.lower()) for name in _SAME_NAME.split()} | {
    "And": ops.logical_and, "Or": ops.logical_or, "Xor": ops.logical_xor, "Not": ops.logical_not,
    "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor,
    "BitwiseNot": ops.invert, "GreaterOrEqual": ops.greater_equal, "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply, "Neg": ops.negative, "Sub": ops.subtract,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Erf": lambda x: ops.erf(x).astype(x.dtype),
    "Identity": lambda x: x,
    "Max": lambda *each: functools.reduce(ops.maximum, each),
    "Mean": lambda *each: functools.reduce(ops.add, each) / len(each),
    "Min": lambda *each: functools.reduce(ops.minimum, each),
    "Pow": lambda x, y: ops.power(x, y).astype(x.dtype),
    "Sum": lambda *each: functools.reduce(ops.add, each),
}  # fmt: skip


def _direct(function: Callable[..., Any]) -> Converter:
    return lambda node: function(*node.inputs)


def _toward_zero(a: Expr, b: Expr) -> Expr:
    return a // b + fold.cast((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


def _divide(a: Tensor, b: Any) -> Tensor:
    if a.dtype in FLOATS:
        return a / b
    return elementwise(lambda a, b: _toward_zero(*fold.unify(a, b)), a, b, name="divide")


def _mod(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if not node.attribute("fmod"):
        return a % b
    return ops.fmod(a, b) if a.dtype in FLOATS else a - _divide(a, b) * b


def _is_inf(node: Node) -> Tensor:
    above, below = (bool(node.attribute(name, 1)) for name in ("detect_positive", "detect_negative"))
    return ((node[0] == math.inf) & above) | ((node[0] == -math.inf) & below)


def _clip(node: Node) -> Tensor:
    limits = (
        node.attribute(name, node.optional(position)) for position, name in enumerate(("min", "max"), 1)
    )
    return ops.clip(node[0], *limits)


def _shift(node: Node) -> Tensor:
    return node[0] << node[1] if node.attribute("direction") == "LEFT" else node[0] >> node[1]


def _dropout(node: Node) -> tuple[Tensor, Tensor]:
    if node.number("training_mode", 2) and node.number("ratio", 1, 0.5):
        raise UnsupportedError("it draws random numbers; export the model for inference")
    return node[0], ops.ones_like(node[0], "bool" if node.opset >= 10 else None)


def _reduction(function: Callable[[Tensor, Any, bool], Tensor]) -> Converter:
    def convert(node: Node) -> Tensor:
        axes = node.numbers("axes", 1) or (() if node.attribute("noop_with_empty_axes") else None)
        return function(node[0], axes, bool(node.attribute("keepdims", 1))).astype(node[0].dtype)

    return convert


def _extreme(reducer: reducers.CommReducer) -> Converter:
    # Unlike NumPy, ONNX gives the extreme of no elements a value.
    return _reduction(
        lambda x, axes, keep: reduce_over(reducer, x, x.shape, several_axes(axes, x), keep, reducer.name)
    )


def _mean(x: Tensor, axes: Any, keep: bool) -> Tensor:
    return _divide(ops.sum(x, axes, keep), fold.product(x.shape[axis] for axis in several_axes(axes, x)))


def _position(find: Callable[..., Tensor]) -> Converter:
    def convert(node: Node) -> Tensor:
        x, axis, keep = node[0], node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
        if node.attribute("select_last_index"):
            return -find(ops.flip(x, axis), axis, keep) + (x.shape[axis] - 1)
        return find(x, axis, keep)

    return convert


def _running(function: Callable[..., Tensor], identity: int) -> Converter:
    def convert(node: Node) -> Tensor:
        axis = one_axis(node.number("axis", 1), node[0])
        turned = (axis,) if node.attribute("reverse") else ()
        x = ops.flip(node[0], turned)
        if node.attribute("exclusive"):
            widths = [(int(each == axis), 0) for each in range(x.ndim)]
            x = ops.pad(x, widths, constant_values=identity)[(*[slice(None)] * axis, slice(-1))]
        return ops.flip(function(x, axis, dtype=x.dtype), turned)

    return convert


def _normalising(function: Callable[..., Tensor]) -> Converter:
    def convert(node: Node) -> Tensor:
        x = node[0]
        if node.opset >= 13:
            return function(x, node.attribute("axis", -1))
        return function(x, range(one_axis(node.attribute("axis", 1), x), x.ndim))

    return convert


def _gemm(node: Node) -> Tensor:
    a = ops.swapaxes(node[0], -1, -2) if node.attribute("transA") else node[0]
    b = ops.swapaxes(node[1], -1, -2) if node.attribute("transB") else node[1]
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    if node.optional(2) is not None and beta != 0:
        product = product + (node[2] if beta == 1 else beta * node[2])
    return product.astype(a.dtype)


def _loss_arguments(node: Node) -> tuple[Tensor, Tensor, Tensor | None, str, int | None]:
    return (
        node[0],
        node[1],
        node.optional(2),
        node.attribute("reduction", "mean"),
        node.attribute("ignore_index"),
    )


def _softmax_cross_entropy(node: Node) -> Any:
    return nn.softmax_cross_entropy(*_loss_arguments(node), return_log_prob=any(node.proto.output[1:]))


CONVERTERS: dict[str, Converter] = {name: _direct(function) for name, function in _DIRECT.items()} | {
    "ArgMax": _position(ops.argmax),
    "ArgMin": _position(ops.argmin),
    "BitShift": _shift,
    "Cast": lambda node: node[0].astype(dtype_of(node.attribute("to"))),
    "Clip": _clip,
    "CumProd": _running(ops.cumprod, 1),
    "CumSum": _running(ops.cumsum, 0),
    "Div": lambda node: _divide(node[0], node[1]),
    "Dropout": _dropout,
    "Einsum": lambda node: ops.einsum(node.attribute("equation"), *node.inputs),
    "Gemm": _gemm,
    "IsInf": _is_inf,
    "LogSoftmax": _normalising(ops.log_softmax),
    "Mod": _mod,
    "NegativeLogLikelihoodLoss": lambda node: nn.nll_loss(*_loss_arguments(node)),
    "ReduceL1": _reduction(lambda x, *how: ops.sum(abs(x), *how)),
    "ReduceL2": _reduction(lambda x, *how: ops.norm(x, 2, *how)),
    "ReduceLogSum": _reduction(lambda x, *how: ops.log(ops.sum(x, *how))),
    "ReduceLogSumExp": _reduction(ops.logsumexp),
    "ReduceMax": _extreme(reducers.max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _extreme(reducers.min),
    "ReduceProd": _reduction(ops.prod),
    "ReduceSum": _reduction(ops.sum),
    "ReduceSumSquare": _reduction(lambda x, *how: ops.sum(x * x, *how)),
    "Softmax": _normalising(ops.softmax),
    "SoftmaxCrossEntropyLoss": _softmax_cross_entropy,
}
