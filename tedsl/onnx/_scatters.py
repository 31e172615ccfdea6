"""Converters for operators that write or pick elements at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.errors import ShapeError
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import ONE, Axis, Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.compute import compute, spatial_axes
from tedsl.lang.scatter import scatter
from tedsl.lang.tensor import Tensor, same_shape
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._node import Converter, Node
from tedsl.ops._arguments import one_axis, replaced, shown
from tedsl.ops._creation import flat_index
from tedsl.ops._indexing import wrapped
from tedsl.ops._order import top_k
from tedsl.ops._shapes import ravel

_OPERATORS = {"add": "+", "max": "max", "min": "min"}


def _scattered(node: Node, axes: Sequence[Axis], places: Sequence[Expr]) -> Tensor:
    """Return the data, with the update at each point of ``axes`` written or combined at ``places``."""
    data, updates, reduction = node[0], node[2], node.attribute("reduction", "none")
    if reduction in _OPERATORS:
        operator = _OPERATORS[reduction]
        combined = scatter(operator, data.shape, axes, places, updates(*axes), name=data.name)
        return elementwise(lambda a, b: fold.binary(operator, a, b), data, combined, name="scatter")
    if reduction == "mean":
        total = data + scatter("+", data.shape, axes, places, updates(*axes), name=data.name)
        count = scatter("+", data.shape, axes, places, ONE, name=data.name) + 1
        return (total / count if data.dtype in FLOATS else total // count).astype(data.dtype)
    if reduction != "none":
        raise UnsupportedError(f"the reduction {reduction!r} is not supported")
    # Finding each element's last writer makes the result the same on every target.
    writer = scatter("max", data.shape, axes, places, flat_index(axes, updates.shape), name=data.name)
    flat = ravel(updates)
    return compute(data.shape, lambda *i: fold.select(writer(*i) >= 0, flat(writer(*i)), data(*i)), "scatter")


def _scatter_elements(node: Node) -> Tensor:
    data, indices, updates = node[0], node[1], node[2]
    if indices.ndim != data.ndim or not same_shape(indices.shape, updates.shape):
        raise ShapeError(f"{shown(indices)} and {shown(updates)}, which must be equal, in {data.ndim} axes")
    along, axes = one_axis(node.attribute("axis", 0), data), spatial_axes(updates.shape)
    return _scattered(node, axes, replaced(axes, along, wrapped(indices(*axes), data.shape[along])))


def _scatter_nd(node: Node) -> Tensor:
    data, indices, updates = node[0], node[1], node[2]
    depth = indices.shape[-1] if indices.ndim else None
    if not isinstance(depth, int) or depth > data.ndim:
        raise ShapeError(f"{shown(indices)}, but its last extent must be a constant of at most {data.ndim}")
    if not same_shape(updates.shape, wanted := (*indices.shape[:-1], *data.shape[depth:])):
        raise ShapeError(f"{shown(updates)}, but the updates must have the shape {wanted}")
    axes = spatial_axes(updates.shape)
    point, rest = axes[: indices.ndim - 1], axes[indices.ndim - 1 :]
    return _scattered(
        node, axes, (*(wrapped(indices(*point, k), data.shape[k]) for k in range(depth)), *rest)
    )


def _top_k(node: Node) -> tuple[Tensor, Tensor]:
    return top_k(node[0], node.number("k", 1), node.attribute("axis", -1), bool(node.attribute("largest", 1)))


CONVERTERS: dict[str, Converter] = {
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
}
