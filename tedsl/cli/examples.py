"""Make up arrays that a function accepts: indices in range, and floats on which it is finite."""

from __future__ import annotations

import bisect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.cli.arguments import ArraySpec
from tedsl.cli.output import UsageError
from tedsl.codegen.verify.intervals import Evaluator, Span
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, byte_size, integer_range, numpy_dtype
from tedsl.ir.expr import Checked, Expr, Has
from tedsl.ir.walk import post_order, reads
from tedsl.lang.graph import as_operations, topological_order
from tedsl.lang.tensor import ComputeOp, LoopOp, Operation, Tensor

_FLOAT_RANGES = ((-2.0, 2.0), (0.05, 0.95), (1.05, 3.0))
"""Tried in turn: any number, a probability, and what acosh needs."""
_PLAIN_INTEGERS = 10


def make_arrays(
    specs: Mapping[Tensor, ArraySpec],
    outputs: Sequence[Tensor],
    sizes: Mapping[Expr, int],
    is_finite: Callable[[dict[Tensor, np.ndarray]], bool],
) -> dict[Tensor, np.ndarray]:
    """Return an array for each of ``specs``: the same in every run."""
    indices = _Indices(outputs, sizes)
    shapes = {tensor: tuple(map(indices.number, tensor.shape)) for tensor in (*specs, *outputs)}
    _check_room(shapes)
    random = np.random.default_rng(0)
    arrays = {tensor: spec.values for tensor, spec in specs.items() if spec.values is not None}
    chosen: dict[Tensor, Any] = {tensor: spec.bounds for tensor, spec in specs.items() if spec.bounds}
    free = [tensor for tensor in specs if tensor not in arrays and tensor not in chosen]
    chosen |= indices.ranges([tensor for tensor in free if tensor.dtype not in FLOATS])
    arrays |= {tensor: _draw(random, shapes[tensor], tensor.dtype, *each) for tensor, each in chosen.items()}
    floats = [tensor for tensor in free if tensor.dtype in FLOATS]
    for bounds in _FLOAT_RANGES:
        arrays |= {tensor: _draw(random, shapes[tensor], tensor.dtype, *bounds) for tensor in floats}
        if not floats or is_finite(arrays):
            return arrays
    return arrays | {
        tensor: _draw(random, shapes[tensor], tensor.dtype, *_FLOAT_RANGES[0]) for tensor in floats
    }


def _check_room(shapes: Mapping[Tensor, tuple[int, ...]]) -> None:
    needed = sum(math.prod(shape) * byte_size(tensor.dtype) for tensor, shape in shapes.items())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 2 * needed > memory:
        raise UsageError(
            f"the arrays would take {needed >> 20:,} MiB, over half of all memory; use smaller shapes"
        )


def _draw(
    random: np.random.Generator, shape: Sequence[int], dtype: str, low: float, high: float
) -> np.ndarray:
    if dtype not in FLOATS:
        return np.asarray(random.integers(int(low), int(high), shape, numpy_dtype(dtype)))
    values: Any = np.asarray(random.random(shape, np.float64 if dtype == "float64" else np.float32))
    values *= high / 2 - low / 2
    values += low / 2
    values *= 2
    return values.astype(numpy_dtype(dtype), copy=False)


class _Indices:
    """Follows integer inputs, as intervals, to the checks that the kernel makes of its indices."""

    def __init__(self, outputs: Sequence[Tensor], sizes: Mapping[Expr, int]) -> None:
        self.sizes, self.evaluator = sizes, Evaluator()
        self.order = topological_order(as_operations(list(outputs)))

    def number(self, extent: int | Expr) -> int:
        return self._span(fold.index(extent), {})[1]

    def ranges(self, inputs: Sequence[Tensor]) -> dict[Tensor, Span]:
        """Return the widest range, without its end, that keeps each input's uses as an index valid."""
        checks = self._checks(inputs)
        spans: dict[Tensor, Span] = {}
        for tensor in inputs:
            extents = [self.number(node.extent) for _, node, holders in checks if tensor in holders]
            most = min(extents, default=2 if tensor.dtype == BOOL else _PLAIN_INTEGERS) - 1
            spans[tensor] = 0, max(min(most, integer_range(tensor.dtype)[1]), 0)
        # The columns of an index array may serve different axes; the shortest decides.
        for op, node, holders in checks:
            for low in 0, 1:

                def fails(high: int, low: int = low, check: Any = (op, node, holders)) -> bool:
                    trial = {each: (low, max(low, min(high, spans[each][1]))) for each in check[2]}
                    return not self._passes(check[0], check[1], spans | trial)

                if not fails(low):
                    widest = range(low, max(spans[each][1] for each in holders) + 1)
                    high = low + bisect.bisect(widest, False, key=fails) - 1
                    for each in holders:
                        first = max(low, spans[each][0])
                        spans[each] = first, max(first, min(high, spans[each][1]))
                    break
        return {tensor: (low, high + 1) for tensor, (low, high) in spans.items()}

    def _checks(self, inputs: Sequence[Tensor]) -> list[tuple[Operation, Checked, set[Tensor]]]:
        sources: dict[Operation, set[Tensor]] = {tensor.op: {tensor} for tensor in inputs}
        found = []

        def holders(roots: Sequence[Expr]) -> set[Tensor]:
            used = (read.tensor for read in reads(roots) if read.dtype not in FLOATS)
            return set().union(*(sources.get(tensor.op, ()) for tensor in used))

        for op in self.order:
            sources.setdefault(op, holders(op.expressions))
            for node in post_order(op.expressions, lambda node: node.has & Has.CHECKED):
                if isinstance(node, Checked) and (own := holders((node.index,))):
                    found.append((op, node, own))
        return found

    def _passes(self, user: Operation, check: Checked, spans: dict[Tensor, Span]) -> bool:
        for op in self.order[: self.order.index(user)]:
            if isinstance(op, ComputeOp) and op.reduction is None:
                pairs = zip(op.outputs, op.body, strict=True)
                spans |= {
                    tensor: self._span(body, spans, op)
                    for tensor, body in pairs
                    if tensor.dtype not in FLOATS
                }
        low, high = self._span(check.index, spans, user)
        return low >= 0 and high < self.number(check.extent)

    def _span(self, value: Expr, tensors: Mapping[Tensor, Span], op: Operation | None = None) -> Span:
        known: dict[Expr, Span] = {size: (number, number) for size, number in self.sizes.items()}
        known |= {read: tensors[read.tensor] for read in reads((value,)) if read.tensor in tensors}
        for axis in (*op.axis, *op.reduce_axis) if isinstance(op, LoopOp) else ():
            first = self.number(axis.dom.min)
            known[axis] = first, first + max(self.number(axis.extent), 1) - 1
        return self.evaluator.span(value, known, lambda _: None)
