"""Work out at import the values that ONNX passes as tensors: axes, shapes and bounds."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from tedsl.errors import BoundsError, TedslError
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Checked, Const, Expr, Read, Reduce
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import combine, rewrite, substitute, substitute_all
from tedsl.lang.evaluate import evaluate
from tedsl.lang.graph import input_placeholders
from tedsl.lang.tensor import ComputeOp, Tensor


class UnsupportedError(TedslError, NotImplementedError):
    """A model uses an operator, a type or a data-dependent shape that cannot be imported."""


class DependsOnInputs(UnsupportedError):
    """A value that the import needs is computed from ``inputs``, which have none yet."""

    def __init__(self, message: str, inputs: list[Tensor]) -> None:
        super().__init__(message)
        self.inputs = inputs
        self.names = [each.name for each in inputs]


def known_elements(tensor: Tensor, role: str) -> list[Any]:
    """Return the elements in row-major order, as Python numbers or as expressions of sizes."""
    if inputs := input_placeholders(tensor):
        names = ", ".join(repr(each.name) for each in inputs)
        message = f"{role} must be known at import, but comes from {names}; give from_onnx its `values`"
        raise DependsOnInputs(message, inputs)
    if any(isinstance(extent, Expr) for extent in tensor.shape):
        raise UnsupportedError(f"the length of {role} is symbolic; give from_onnx the inputs' `shapes`")
    inline = functools.partial(_inline, {})
    elements = [simplify(rewrite(tensor(*point), inline)) for point in np.ndindex(*tensor.shape)]
    if any(not isinstance(each, Const) and not each.free for each in elements):
        return evaluate(tensor).ravel().tolist()
    return [each.value if isinstance(each, Const) else each for each in elements]


def _inline(done: dict[Expr, Expr], node: Expr) -> Expr | None:
    match node:
        case Checked(Const(index), Const(extent), site) if not 0 <= index < extent:
            raise BoundsError(f"the index {index} is outside {site.tensor!r}, whose length is {extent}")
        case Checked(index):
            return index
        case Read(Tensor(ComputeOp() as op, value_index), indices):
            element = substitute(op.body[value_index], dict(zip(op.axis, indices, strict=True)))
            element = _unrolled(element) if isinstance(element, Reduce) else element
            return rewrite(element, functools.partial(_inline, done), done=done)
    return None


def _unrolled(reduction: Reduce) -> Expr:
    if reduction.where is not TRUE or any(bound.free for axis in reduction.axes for bound in axis.dom):
        raise UnsupportedError(
            "a shape is reduced over a symbolic length; give from_onnx the inputs' `shapes`"
        )
    ranges = (range(int(axis.dom.min), int(axis.dom.min + axis.extent)) for axis in reduction.axes)
    total = reduction.reducer.identities
    for point in itertools.product(*ranges):
        values = substitute_all(
            reduction.values, dict(zip(reduction.axes, map(fold.index, point), strict=True))
        )
        total = combine(reduction.reducer, total, values)
    return total[reduction.index]
