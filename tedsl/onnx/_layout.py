"""Converters for operators that make, move and pick elements."""

from __future__ import annotations

import itertools
from typing import Any

import onnx

from tedsl import ops
from tedsl.errors import ShapeError
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX
from tedsl.ir.expr import Expr
from tedsl.lang import tag
from tedsl.lang.broadcast import broadcast_shape
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, const
from tedsl.lang.tensor import Tensor, same_extent
from tedsl.onnx._node import Converter, Node, dtype_of
from tedsl.ops._arguments import one_axis, replaced, several_axes, shown
from tedsl.ops._indexing import wrapped


def _shape(node: Node) -> Tensor:
    extents = node[0].shape[node.attribute("start", 0) : node.attribute("end")]
    return ops.stack([ops.full((), extent) for extent in extents]) if extents else ops.zeros((0,), INDEX)


def _constant_of_shape(node: Node) -> Tensor:
    value = node.attribute("value")
    if value is None:
        return ops.zeros(node.numbers("shape", 0))
    return ops.full(
        node.numbers("shape", 0), onnx.numpy_helper.to_array(value).item(), dtype_of(value.data_type)
    )


def _range(node: Node) -> Tensor:
    bounds = (node.number(name, position) for position, name in enumerate(("start", "limit", "delta")))
    return ops.arange(*bounds, dtype=node[0].dtype)  # type: ignore[misc]


def _eye_like(node: Node) -> Tensor:
    dtype = node[0].dtype if node.attribute("dtype") is None else dtype_of(node.attribute("dtype"))
    return ops.eye(node[0].shape[0], node[0].shape[-1], node.attribute("k", 0), dtype)


def _reshape(node: Node) -> Tensor:
    x, shape = node[0], node.numbers("shape", 1)
    if not node.attribute("allowzero"):
        shape = [x.shape[axis] if same_extent(n, 0) and axis < x.ndim else n for axis, n in enumerate(shape)]
    return ops.reshape(x, shape)


def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", 1)
    return ops.reshape(x, (fold.product(x.shape[:axis]), fold.product(x.shape[axis:])))


def _expand(node: Node) -> Tensor:
    return ops.broadcast_to(node[0], broadcast_shape([node[0], ops.zeros(node.numbers("shape", 1))]))


def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.numbers("starts", 1), node.numbers("ends", 2)
    axes = several_axes(node.numbers("axes", 3) or range(len(starts)), x)
    steps = node.numbers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError("its starts, ends, axes and steps must have one length")
    # A stop that no length reaches is "to the end", which keeps a symbolic extent plain.
    ends = [
        None if isinstance(end, int) and (end if step > 0 else -end) >= 2**62 else end
        for end, step in zip(ends, steps, strict=True)
    ]
    # Backwards from before the start, ONNX gives the first element, where NumPy gives none.
    starts = [
        fold.maximum(fold.index(start), -x.shape[axis]) if step < 0 and not same_extent(start, -1) else start
        for start, step, axis in zip(starts, steps, axes, strict=True)
    ]
    slices = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return x[(*(slices.get(axis, slice(None)) for axis in range(x.ndim)), ...)]


def _split(node: Node) -> list[Tensor]:
    x, parts = node[0], len(node.proto.output)
    axis = one_axis(node.attribute("axis", 0), x)
    lengths = node.numbers("split", 1) or [fold.ceil_divide(fold.index(x.shape[axis]), parts)] * parts
    return ops.split(x, [as_extent(end, "Split") for end in itertools.accumulate(lengths[:-1])], axis)


def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.numbers("pads", 1)
    axes = several_axes(node.numbers("axes", 3), x)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"it pads {len(axes)} axes, so it needs {2 * len(axes)} widths, not {len(pads)}")
    pairs = [
        (pads[axes.index(axis)], pads[axes.index(axis) + len(axes)]) if axis in axes else (0, 0)
        for axis in range(x.ndim)
    ]

    def cut(width: Any) -> int:
        return -width if isinstance(width, int) and width < 0 else 0

    kept = (*(slice(cut(before), -cut(after) or None) for before, after in pairs), ...)
    widths = [(before + cut(before), after + cut(after)) for before, after in pairs]
    value = node.attribute("value", 0) if node.optional(2) is None else ops.reshape(node[2], ())
    mode = node.attribute("mode", "constant")
    # A cut may reach into constant padding, but the other modes copy only from what is kept.
    return ops.pad(x, widths, mode, value)[kept] if mode == "constant" else ops.pad(x[kept], widths, mode)


def _gather_elements(node: Node) -> Tensor:
    x, indices = node[0], node[1]
    axis = one_axis(node.attribute("axis", 0), x)
    if x.ndim != indices.ndim:
        raise ShapeError(f"{shown(x)} and {shown(indices)}, but their ranks must be equal")

    def element(*i: Expr) -> Expr:
        return x(*replaced(i, axis, wrapped(indices(*i), x.shape[axis])))

    return compute(indices.shape, element, "gather_elements", tag.INJECTIVE)


def _one_hot(node: Node) -> Tensor:
    indices, depth, values = node[0].astype(INDEX), node.number("depth", 1), node[2]
    depth = int(depth) if node[1].dtype in FLOATS else depth
    indices = ops.where(indices < 0, indices + depth, indices) if node.opset >= 11 else indices
    return ops.one_hot(indices, depth, node.attribute("axis", -1), values.dtype, values[1], values[0])


def _triangle(node: Node) -> Tensor:
    k = 0 if node.optional(1) is None else const(ops.reshape(node[1], ())(), INDEX)
    return (ops.triu if node.attribute("upper", 1) else ops.tril)(node[0], k)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda node: ops.concatenate(node.inputs, node.attribute("axis")),
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": lambda node: ops.take(node[0], node[1], node.attribute("axis", 0)),
    "GatherElements": _gather_elements,
    "GatherND": lambda node: ops.gather_nd(node[0], node[1], node.attribute("batch_dims", 0), index_axis=-1),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node: ops.full((), node[0].size, INDEX),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda node: ops.squeeze(node[0], node.numbers("axes", 1)),
    "Tile": lambda node: ops.tile(node[0], node.numbers("repeats", 1)),
    "Transpose": lambda node: ops.transpose(node[0], node.attribute("perm")),
    "Trilu": _triangle,
    "Unsqueeze": lambda node: ops.expand_dims(node[0], node.numbers("axes", 1)),
}
