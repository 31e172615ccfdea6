"""Views, and the operators that copy elements into another arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from tedsl import ops
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Tensor
from tedsl.ops._arguments import inserted, replaced
from tedsl.ops._indexing import wrapped
from tedsl.torch.backend.operators.table import Masking, Result, converted, lowers, require

_MOST_CONSTANTS = 64


def _reshaped_back(base: Tensor, new: Tensor, *arguments: Any) -> Tensor:
    return ops.reshape(new, base.shape)


@lowers("view _unsafe_view squeeze.default,dim,dims", put=_reshaped_back)
def _view(out: Result, x: Tensor, *arguments: Any) -> Tensor:
    return ops.reshape(x, out.shape)


lowers("alias detach", Masking.ELEMENTWISE, _reshaped_back)(lambda out, x: x)
lowers("unsqueeze", Masking.ALONG, _reshaped_back)(lambda out, x, dim: ops.expand_dims(x, dim))
lowers("expand")(lambda out, x, *_, **options: compute(out.shape, lambda *i: broadcast_read(x, i), "expand"))


def _swapped(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return ops.swapaxes(x, first, second) if x.ndim else x


def _unpermuted(base: Tensor, new: Tensor, dims: Sequence[int]) -> Tensor:
    order = [each % base.ndim for each in dims]
    return ops.transpose(new, [order.index(axis) for axis in range(base.ndim)])


lowers("t transpose.int", put=lambda base, new, *dims: _swapped(new, *dims))(
    lambda out, x, *dims: _swapped(x, *dims)
)
lowers("permute", put=_unpermuted)(lambda out, x, dims: ops.transpose(x, dims))


def _start(x: Tensor, axis: int, start: Any) -> Expr:
    first = wrapped(start or 0, x.shape[axis])
    return fold.maximum(first, 0) if not isinstance(start, int) or start < 0 else first


def _put_slice(
    base: Tensor, new: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    axis = dim % base.ndim
    first = _start(base, axis, start)

    def element(*i: Expr) -> Expr:
        offset = i[axis] - first
        inside = (offset >= 0) & (offset // step < new.shape[axis]) & (offset % step == 0)
        return fold.select(inside, new(*replaced(i, axis, offset // step)), base(*i))

    return compute(base.shape, element, "assign")


@lowers("slice.Tensor", Masking.ALONG, _put_slice)
def _slice(out: Result, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    axis = dim % x.ndim
    first = _start(x, axis, start)
    return compute(out.shape, lambda *i: x(*replaced(i, axis, first + i[axis] * step)), "slice")


def _put_selected(base: Tensor, new: Tensor, dim: int, index: Any) -> Tensor:
    axis = dim % base.ndim
    place = wrapped(index, base.shape[axis])
    return compute(
        base.shape, lambda *i: fold.select(i[axis] == place, new(*replaced(i, axis)), base(*i)), "assign"
    )


@lowers("select.int", Masking.ALONG, _put_selected)
def _select(out: Result, x: Tensor, dim: int, index: Any) -> Tensor:
    axis = dim % x.ndim
    return compute(out.shape, lambda *i: x(*inserted(i, axis, wrapped(index, x.shape[axis]))), "select")


lowers("unbind.int", Masking.ALONG)(lambda out, x, dim=0: _select(out, x, dim, out.position))
lowers("split.Tensor", Masking.ALONG)(lambda out, x, size, dim=0: _slice(out, x, dim, size * out.position))
lowers("split_with_sizes", Masking.ALONG)(
    lambda out, x, sizes, dim=0: _slice(out, x, dim, sum(sizes[: out.position]))
)


@lowers("unfold")
def _unfold(out: Result, x: Tensor, dim: int, size: Any, step: Any) -> Tensor:
    axis = dim % x.ndim
    return compute(out.shape, lambda *i: x(*replaced(i[:-1], axis, i[axis] * step + i[-1])), "unfold")


def _put_diagonal(base: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    row, column = dim1 % base.ndim, dim2 % base.ndim

    def element(*i: Expr) -> Expr:
        others = [index for axis, index in enumerate(i) if axis not in (row, column)]
        along = i[row if offset >= 0 else column]
        on_it = (i[column] - i[row] == offset) & (along < new.shape[-1])
        return fold.select(on_it, new(*others, along), base(*i))

    return compute(base.shape, element, "assign")


@lowers("diagonal", put=_put_diagonal)
def _diagonal(out: Result, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    starts = {dim1 % x.ndim: max(-offset, 0), dim2 % x.ndim: max(offset, 0)}

    def element(*i: Expr) -> Expr:
        others = iter(i)
        return x(*[i[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.ndim)])

    return compute(out.shape, element, "diagonal")


@lowers("fill_diagonal")
def _fill_diagonal(out: Result, x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    require(x.ndim == 2 and not wrap and not isinstance(fill_value, Tensor), "it is no plain diagonal")
    value = converted(fill_value, out.dtype)
    return compute(x.shape, lambda i, j: fold.select(i == j, value, x(i, j)), "assign")


@lowers("diag_embed")
def _diag_embed(out: Result, x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return _put_diagonal(ops.zeros(out.shape, out.dtype), x, offset, dim1, dim2)


lowers("cat")(lambda out, parts, dim=0: ops.concatenate([converted(x, out.dtype) for x in parts], dim))
lowers("stack")(lambda out, parts, dim=0: ops.stack([converted(x, out.dtype) for x in parts], dim))
lowers("flip")(lambda out, x, dims: ops.flip(x, tuple(dims)) if dims and x.ndim else x)
lowers("repeat")(lambda out, x, repeats: ops.tile(x, tuple(repeats)))
lowers("tril")(lambda out, x, diagonal=0: ops.tril(x, diagonal))
lowers("triu")(lambda out, x, diagonal=0: ops.triu(x, diagonal))


@lowers("roll")
def _roll(out: Result, x: Tensor, shifts: Sequence[Any], dims: Any = ()) -> Tensor:
    for shift, dim in zip(shifts, dims or [None], strict=True):
        x = ops.roll(x, shift, dim)
    return x


def _widths(x: Tensor, padding: Sequence[Any]) -> list[tuple[Any, Any]]:
    pairs = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs


@lowers("constant_pad_nd")
def _pad(out: Result, x: Tensor, padding: Sequence[Any], value: Any = 0) -> Tensor:
    """A negative width crops."""
    widths = _widths(x, padding)

    def element(*i: Expr) -> Expr:
        source = [index - before for index, (before, _) in zip(i, widths, strict=True)]
        padded = [
            axis for axis, pair in enumerate(widths) if any(not isinstance(n, int) or n > 0 for n in pair)
        ]
        inside = fold.conjunction((source[axis] >= 0) & (source[axis] < x.shape[axis]) for axis in padded)
        return fold.select(inside, x(*source), converted(value, out.dtype))

    return compute(out.shape, element, "pad")


for _rank in "123":
    lowers(f"reflection_pad{_rank}d")(lambda out, x, padding: ops.pad(x, _widths(x, padding), "reflect"))
    lowers(f"replication_pad{_rank}d")(lambda out, x, padding: ops.pad(x, _widths(x, padding), "edge"))


@lowers("arange.default,start,start_step")
def _arange(out: Result, *bounds: Any, **options: Any) -> Tensor:
    start, _, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = "float64" if out.dtype in FLOATS else INDEX
    start, step = converted(start, dtype), converted(step, dtype)
    return compute(out.shape, lambda i: start + fold.cast(i, dtype) * step, "arange")


@lowers("im2col")
def _im2col(out: Result, x: Tensor, size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    padded = _pad(Result(_padded_shape(x, padding), out.dtype, 0, []), x, [padding[1]] * 2 + [padding[0]] * 2)
    counts = [(padded.shape[k - 2] - dilation[k] * (size[k] - 1) - 1) // stride[k] + 1 for k in range(2)]

    def element(*i: Expr) -> Expr:
        return padded(*i[:-4], *(i[k - 2] * stride[k] + i[k - 4] * dilation[k] for k in range(2)))

    return ops.reshape(compute((*x.shape[:-2], *size, *counts), element, "patches"), out.shape)


def _padded_shape(x: Tensor, padding: Sequence[Any]) -> Any:
    return *x.shape[:-2], *(n + 2 * width for n, width in zip(x.shape[-2:], padding, strict=True))


lowers("eye.default,m")(lambda out, *args, **options: ops.eye(out.shape[0], out.shape[1], 0, out.dtype))


@lowers("lift_fresh")
def _constant(out: Result, values: Any) -> Tensor:
    with _disable_current_modes():
        require(values is not None and values.numel() <= _MOST_CONSTANTS, "it is a large constant")
        return ops.array(values.tolist(), out.dtype)
