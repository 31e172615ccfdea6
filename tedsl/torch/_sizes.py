"""Trace with a size variable for each of a tracer's symbolic sizes, and turn extents back into those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tedsl.driver.tracing import Graph, Trace
from tedsl.errors import TedslError
from tedsl.ir import fold
from tedsl.ir.expr import Binary, Const, Expr, Var
from tedsl.ir.walk import substitute
from tedsl.lang.declare import size_var
from tedsl.lang.tensor import Tensor
from tedsl.torch._unbacked import assume_equalities

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def symbolic_trace(
    shapes: Sequence[Sequence[Any]], trace: Callable[[list[tuple[Any, ...]]], Trace]
) -> tuple[Trace, list[tuple[Any, ...]]] | None:
    """Return the trace for ``shapes``, and the shapes of its outputs, unless it needs real extents."""

    def attempt(shapes: Sequence[Sequence[Any]], also: Sequence[int] = ()) -> Any:
        """Trace with a variable for each symbolic size, and for the numbers in ``also``."""
        sizes: dict[Expr, Any] = {}

        def variable(size: Any) -> Any:
            if type(size) is int and size not in also:
                return size
            known = next((each for each, other in sizes.items() if guard_or_false(size == other)), None)
            sizes[known := size_var(f"size{len(sizes) or ''}") if known is None else known] = size
            return known

        try:
            traced = trace([tuple(map(variable, shape)) for shape in shapes])
            return traced, [tuple(_size(n, sizes) for n in each.shape) for each in traced.graph.outputs]
        except (TedslError, TypeError, KeyError):
            return None

    found: tuple[Trace, list[tuple[Any, ...]]] | None = attempt(shapes) or assume_equalities(shapes, attempt)
    return found


def output_shapes(graph: Graph, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    sizes: dict[Expr, Any] = {}
    for own, given in zip(graph.inputs, inputs, strict=True):
        pairs = zip(own.shape, given.shape, strict=True) if isinstance(own, Tensor) else [(own, given)]
        for extent, size in pairs:
            if isinstance(extent, Var) and extent.dtype == "int64":
                sizes.setdefault(extent, int(size) if type(size) is float else size)
    return [tuple(_size(n, sizes) for n in each.shape) for each in graph.outputs]


def _size(extent: Any, sizes: Mapping[Expr, Any]) -> Any:
    match extent:
        case int():
            return extent
        case Const(value):
            return value
        case Binary(symbol, left, right) if symbol in _ARITHMETIC:
            return _ARITHMETIC[symbol](_size(left, sizes), _size(right, sizes))
    if all(type(sizes[each]) is int for each in extent.free):
        return int(substitute(extent, {each: fold.index(sizes[each]) for each in extent.free}))
    return sizes[extent]
