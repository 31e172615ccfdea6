"""Pickle values that hold tensor graphs, for a worker process. Nothing is ever stored in this form."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Iterable
from typing import Any

from tedsl.autodiff.controls import CustomOp
from tedsl.autodiff.derivation import sources
from tedsl.autodiff.trees import leaves
from tedsl.ir import fold
from tedsl.ir.expr import Axis, Expr
from tedsl.ir.walk import post_order
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import LoopOp, Operation, Tensor


def pack(value: Any, roots: Iterable[Operation]) -> bytes:
    """Pickle ``value``, whose graph ends in ``roots``. It needs none of the user's code to be read."""
    expressions: list[Expr] = []
    for op in topological_order(roots, sources):
        axes = (*op.axis, *op.reduce_axis) if isinstance(op, LoopOp) else ()
        expressions += [*map(fold.index, op.shape), *axes, *op.expressions]
    # Oldest first: a node then finds its operands written, so that pickle never recurses far, and the
    # copies are made in the order of the originals, by which the simplifier sorts terms.
    nodes = sorted(post_order(expressions), key=lambda node: node.serial)
    file = io.BytesIO()
    _Pickler(file).dump((nodes, value))
    return file.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)[1]


class _Pickler(pickle.Pickler):
    """Calls the constructors again, which intern the nodes and derive what is cached on them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Axis):
            return Axis, (value.name, value.dom, value.kind)
        if isinstance(value, Expr):
            return type(value), tuple(_fields(value).values())
        if isinstance(value, Tensor):
            return Operation.output, (value.op, value.value_index)
        if isinstance(value, CustomOp):
            # The user's objects stay behind. A derivation holds the graph of the backward function.
            arguments = tuple(
                each if isinstance(each, Tensor | Expr) else 0 for each in leaves(value.arguments)
            )
            portable = {"arguments": arguments, "result": tuple(value.results), "backward": None}
            return _operation, (CustomOp, _fields(value) | portable)
        if isinstance(value, Operation):
            return _operation, (type(value), _fields(value))
        return NotImplemented


def _fields(value: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if name != "serial"}


def _operation(kind: type[Operation], fields: dict[str, Any]) -> Operation:
    return kind(**fields)
