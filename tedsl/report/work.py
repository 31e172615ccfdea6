"""Count what a computation needs at the least: the bytes of its arguments, and its arithmetic."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, byte_size
from tedsl.ir.expr import Binary, Call, Const, Expr, Reduce
from tedsl.ir.walk import post_order, reads, substitute
from tedsl.lang.tensor import LoopOp, ScatterOp, Tensor
from tedsl.schedules.inlining import expanded
from tedsl.schedules.schedule import Schedule

_FREE = ("negate", "abs", "round_to_storage")


class Work(NamedTuple):
    bytes_read: int
    """Each input once, or just the elements that a gather picks."""
    bytes_written: int
    flops: int
    """The floating operations of the formulas. A function such as ``exp`` counts as one."""

    @property
    def bytes(self) -> int:
        return self.bytes_read + self.bytes_written


def count_work(schedule: Schedule, args: Sequence[Any], sizes: Mapping[Expr, int]) -> Work | None:
    if any(size not in sizes for size in schedule.sizes):
        return None
    values = {size: fold.index(value) for size, value in sizes.items()}
    values |= {count: substitute(count.axis.extent, values) for count in schedule._counts}

    def count(extents: Iterable[int | Expr]) -> int:
        numbers = (substitute(fold.index(extent), values) for extent in extents)
        return math.prod(max(each.value, 0) if isinstance(each, Const) else 1 for each in numbers)

    flops, loaded = 0, collections.Counter[Tensor]()
    for stage in schedule.stages:
        if isinstance(op := stage.op, LoopOp):
            points = count(axis.extent for axis in (*op.axis, *op.reduce_axis))
            flops += points * (_operations(op.expressions) + isinstance(op, ScatterOp))
            for read in () if stage._inlined else reads(expanded(stage)):
                loaded[read.tensor] += points
    read_bytes = written = 0
    for tensor in (each for each in args if isinstance(each, Tensor)):
        if isinstance(tensor.op, LoopOp):
            written += count(tensor.shape) * byte_size(tensor.dtype)
        else:
            read_bytes += min(count(tensor.shape), loaded[tensor]) * byte_size(tensor.dtype)
    return Work(read_bytes, written, flops)


def _operations(roots: Sequence[Expr]) -> int:
    total = 0
    for node in post_order(roots):
        match node:
            case Reduce(reducer, index=0):
                total += _operations(reducer.results)
            case Binary() if node.dtype in FLOATS:
                total += 1
            case Call(function) if node.dtype in FLOATS and function not in _FREE:
                total += 2 if function == "fma" else 1
    return total
