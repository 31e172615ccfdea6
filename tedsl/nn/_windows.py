"""The geometry that convolutions, pooling and resampling share: a window along one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Expr
from tedsl.lang.declare import as_extent
from tedsl.lang.tensor import Extent, Tensor
from tedsl.ops._arguments import is_integer, shown
from tedsl.ops._shapes import require


@dataclass(frozen=True, eq=False)
class Window:
    """At each of ``count`` positions ``p``, the elements ``index(p, k)`` for ``k`` in ``range(width)``."""

    count: Extent
    width: Extent
    index: Callable[[Expr, Expr], Expr]
    holds: Callable[[Expr, Expr], Expr]
    """Whether that element is in the tensor, and not padding."""
    fits: Any = True
    """Whether there is at least one position."""


def sliding(
    length: Extent,
    width: Extent,
    stride: int,
    padding: tuple[Extent, Extent],
    dilation: int,
    ceil_mode: bool = False,
) -> Window:
    """With ``ceil_mode``, the last window may hang over the padding, unless it would start there."""
    before, after = padding
    room = fold.index(length + before + after - dilation * (width - 1) - 1)
    last = room // stride
    if ceil_mode:
        last = fold.minimum(fold.ceil_divide(room, stride), (length + before - 1) // stride)

    def index(p: Expr, k: Expr) -> Expr:
        return p * stride + k * dilation - before

    def holds(p: Expr, k: Expr) -> Expr:
        from_start = TRUE if is_zero(before) else index(p, k) >= 0
        return from_start & (TRUE if is_zero(after) and not ceil_mode else index(p, k) < length)

    return Window(as_extent(fold.maximum(last + 1, 0), "a window"), width, index, holds, last >= 0)


def adaptive(length: Extent, count: Extent) -> Window:
    """Cover ``length`` with ``count`` windows of nearly one width, which overlap where they must."""
    if isinstance(length, int) and isinstance(count, int) and length and count and length % count == 0:
        return sliding(length, length // count, length // count, (0, 0), 1)

    def index(p: Expr, k: Expr) -> Expr:
        return p * length // count + k

    def holds(p: Expr, k: Expr) -> Expr:
        return (index(p, k) * count < (p + 1) * length) & (index(p, k) < length)

    width = as_extent(fold.ceil_divide(fold.index(length), count) + 1, "a window")
    return Window(count, width, index, holds, fold.index(length) > 0)


def is_zero(extent: Extent) -> bool:
    return isinstance(extent, int) and extent == 0


def fitting(result: Tensor, windows: Sequence[Window], input: Tensor, operator: str) -> Tensor:
    """Return ``result``, on the condition that no axis of ``input`` is shorter than its window."""
    message = f"{shown(input)}, which is too small for the window of {operator}; pad it, or use a smaller one"
    return require(result, fold.conjunction(fold.as_expr(window.fits) for window in windows), message)


def check_rank(input: Tensor, rank: int, operator: str) -> None:
    if input.ndim not in (rank + 1, rank + 2):
        names = ", ".join("DHW"[-rank:])
        raise ShapeError(located(f"{shown(input)}, but {operator} takes (N, C, {names}) or (C, {names})"))


def per_axis(value: Any, rank: int, name: str, operator: str, least: int = 1) -> tuple[int, ...]:
    """Return an integer for each spatial axis, given those or one for all."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank) or not all(is_integer(each) and each >= least for each in values):
        several = f", or {rank} of them" if rank > 1 else ""
        message = f"{name} of {operator} must be a Python integer of at least {least}{several}, not {value!r}"
        raise ShapeError(located(message))
    return tuple(map(int, values)) * (rank // len(values))
