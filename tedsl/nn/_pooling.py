"""Average and max pooling, with the arguments of ``torch.nn.functional``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang import reducers
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, max_value, min_value, reduce_axis
from tedsl.lang.tensor import Tensor
from tedsl.nn._arguments import floats
from tedsl.nn._windows import Window, adaptive, check_rank, fitting, per_axis, sliding
from tedsl.ops._arguments import as_tensor, is_integer
from tedsl.ops._creation import flat_index


def _over_windows(input: Tensor, windows: Sequence[Window], formula: Callable[..., Any], name: str) -> Any:
    """Compute ``formula(point, source, inside, offsets)``, where ``source`` indexes ``input``."""
    rank = len(windows)
    offsets = [reduce_axis((0, window.width), f"k{axis}") for axis, window in enumerate(windows)]

    def element(*i: Expr) -> Any:
        triples = list(zip(windows, i[-rank:], offsets, strict=True))
        source = (*i[:-rank], *(window.index(p, k) for window, p, k in triples))
        return formula(i, source, fold.conjunction(window.holds(p, k) for window, p, k in triples), offsets)

    return compute((*input.shape[:-rank], *(window.count for window in windows)), element, name)


def _average(input: Tensor, windows: Sequence[Window], divisor: Callable[..., Any], name: str) -> Tensor:
    def formula(point: Sequence[Expr], source: Sequence[Expr], inside: Expr, offsets: Any) -> Expr:
        return reducers.sum(input(*source), axis=offsets, where=inside) / divisor(*point[-len(windows) :])

    return fitting(_over_windows(input, windows, formula, name), windows, input, name)


def _first_greatest(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    """PyTorch picks the first maximum of a window, but its last NaN."""
    (i, x), (j, y) = a, b
    wins = fold.select(x != x, (y == y) | (i > j), (x > y) | ((x == y) & (i < j)))
    return fold.select(wins, i, j), fold.select(wins, x, y)


_WINNER = reducers.comm_reducer(_first_greatest, lambda i, x: (max_value(i), min_value(x)), "argmax")


def _maximum(input: Tensor, windows: Sequence[Window], return_indices: bool, name: str) -> Any:
    def position(source: Sequence[Expr]) -> Expr:
        return flat_index(source[-len(windows) :], input.shape[-len(windows) :])

    def winner(_: Any, source: Sequence[Expr], inside: Expr, offsets: Any) -> Any:
        return _WINNER((position(source), input(*source)), axis=offsets, where=inside)

    indices, _ = _over_windows(input, windows, winner, f"{name}_indices")

    def value(point: Sequence[Expr], source: Sequence[Expr], inside: Expr, offsets: Any) -> Expr:
        # Unlike a gather, a sum of one term has a gradient that needs no scatter.
        return reducers.sum(
            input(*source), axis=offsets, where=inside & (position(source) == indices(*point))
        )

    values = fitting(_over_windows(input, windows, value, name), windows, input, name).astype(input.dtype)
    return (values, indices) if return_indices else values


def _sliding_windows(
    input: Tensor,
    rank: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    name: str,
) -> list[Window]:
    check_rank(input, rank, name)
    widths = per_axis(kernel_size, rank, "kernel_size", name)
    strides = widths if stride is None or stride in ((), []) else per_axis(stride, rank, "stride", name)
    margins = per_axis(padding, rank, "padding", name, least=0)
    if any(2 * margin > width for margin, width in zip(margins, widths, strict=True)):
        raise ShapeError(located(f"padding of {name} must be at most half of {kernel_size}, not {padding}"))
    every = zip(
        input.shape[-rank:], widths, strides, margins, per_axis(dilation, rank, "dilation", name), strict=True
    )
    return [
        sliding(n, width, step, (margin, margin), gap, ceil_mode) for n, width, step, margin, gap in every
    ]


def _adaptive_windows(input: Tensor, rank: int, output_size: Any, name: str) -> list[Window]:
    check_rank(input, rank, name)
    sizes = tuple(output_size) if isinstance(output_size, tuple | list) else (output_size,) * rank
    if len(sizes) != rank:
        raise ShapeError(located(f"output_size of {name} must be one size or {rank}, not {output_size!r}"))
    pairs = zip(input.shape[-rank:], sizes, strict=True)
    return [adaptive(n, n if size is None else as_extent(size, name)) for n, size in pairs]


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return function


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """Return the mean of each window. With ``count_include_pad``, the zeros of the padding count."""
        input = floats(input, f"the input of {name}")
        windows = _sliding_windows(input, rank, kernel_size, stride, padding, 1, ceil_mode, name)
        if divisor_override is not None and not (is_integer(divisor_override) and divisor_override):
            message = f"divisor_override of {name} must be an integer other than 0, not {divisor_override!r}"
            raise ShapeError(located(message))
        margins = per_axis(padding if count_include_pad else 0, rank, "padding", name, least=0)

        def counted(window: Window, p: Expr, length: Any, margin: int) -> Any:
            if count_include_pad and not ceil_mode:
                return window.width
            start = window.index(p, fold.index(0))
            return fold.minimum(start + window.width, length + margin) - fold.maximum(start, -margin)

        def divisor(*point: Expr) -> Any:
            return divisor_override or fold.product(
                map(counted, windows, point, input.shape[-rank:], margins)
            )

        return _average(input, windows, divisor, name)

    return _named(pool, name)


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Return the maximum of each window. Among ties, the first gets all of the gradient."""
        input = as_tensor(input, f"the input of {name}")
        windows = _sliding_windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode, name)
        return _maximum(input, windows, return_indices, name)

    return _named(pool, name)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def pool(input: Tensor, output_size: Any) -> Tensor:
        """Return the means of as many windows as ``output_size`` says. A size of None keeps its axis."""
        input = floats(input, f"the input of {name}")
        windows = _adaptive_windows(input, rank, output_size, name)

        def counted(window: Window, p: Expr, length: Any) -> Expr:
            return fold.ceil_divide((p + 1) * length, window.count) - p * length // window.count

        return _average(
            input, windows, lambda *p: fold.product(map(counted, windows, p, input.shape[-rank:])), name
        )

    return _named(pool, name)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """Return the maxima of as many windows as ``output_size`` says. A size of None keeps its axis."""
        input = as_tensor(input, f"the input of {name}")
        return _maximum(input, _adaptive_windows(input, rank, output_size, name), return_indices, name)

    return _named(pool, name)


avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
