"""The operators that tensors also have as methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.lang.broadcast import elementwise
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import Tensor, as_copy
from tedsl.ops import (
    _contractions,
    _cumulative,
    _elementwise,
    _gathers,
    _indexing,
    _reductions,
    _scatters,
    _shapes,
)


def _loose_or_packed(function: Callable[[Tensor, Any], Tensor], nothing: Any) -> Callable[..., Tensor]:
    """Accept both ``x.reshape(2, 3)`` and ``x.reshape((2, 3))``."""

    def method(x: Tensor, *given: Any) -> Tensor:
        return function(x, given[0] if len(given) == 1 else given or nothing)

    return method


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """Take NumPy's permutation, but not the one that PyTorch would read as a swap."""
    if x.ndim == 2 and axes in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
        message = (
            f"transpose{axes} leaves {x.name!r} as it is in NumPy, and swaps its axes in PyTorch; "
            f"to swap them, write .T or .swapaxes{axes}"
        )
        raise ShapeError(located(message))
    return _loose_or_packed(_shapes.transpose, None)(x, *axes)


_UNCHANGED: tuple[Callable[..., Any], ...] = (
    _cumulative.cumprod, _cumulative.cumsum, _elementwise.clip, _gathers.take, _reductions.all,
    _reductions.any, _reductions.argmax, _reductions.argmin, _reductions.max, _reductions.mean,
    _reductions.min, _reductions.prod, _reductions.std, _reductions.sum, _reductions.var, _shapes.ravel,
    _shapes.squeeze, _shapes.swapaxes, _shapes.copy, _contractions.dot,
)  # fmt: skip

METHODS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _UNCHANGED},
    "reshape": _loose_or_packed(_shapes.reshape, ()),
    "transpose": _transpose,
    "flatten": lambda x: as_copy(_shapes.ravel(x)),
    "_elementwise": elementwise,
    "_operations": lambda tensor: topological_order([tensor.op]),
    "_at": _scatters.At,
    "_getitem": _indexing.getitem,
    "_matmul": _contractions.matmul,
}
