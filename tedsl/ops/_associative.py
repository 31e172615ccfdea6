"""Scans by an associative function, which can be cut into blocks that run in parallel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tedsl.autodiff.controls import copy
from tedsl.autodiff.trees import leaves, leaves_like, map_leaves
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, placeholder
from tedsl.lang.scan import scan_states
from tedsl.lang.steps import typical_size
from tedsl.lang.tensor import Tensor, format_shape, same_extent, same_shape
from tedsl.ops._arguments import as_tensor, one_axis, replaced, shown
from tedsl.ops._joining import flip

Combine: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]

BLOCK = 128
SHORTEST_BLOCKED = 8 * BLOCK
_ENOUGH_ROWS = 256
"""So many scans side by side are parallel enough not to be worth twice the arithmetic."""
_SYMBOLIC_LEVELS = 2


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Return ``elems[0], fn(elems[0], elems[1]), ...`` along ``axis``, where ``fn`` is associative.

    ``elems`` may be a tuple, list or dict of tensors. ``fn`` gets them with more axes in the place of
    ``axis``, and must treat those as a batch.
    """
    if not callable(fn) or isinstance(fn, Tensor):
        raise DTypeError(located(f"associative_scan takes the function first, not {type(fn).__name__}"))
    xs = [as_tensor(each, "each of the elems of associative_scan") for each in leaves(elems)]
    if not xs:
        return elems
    along = one_axis(axis, xs[0])
    for each in xs:
        if one_axis(axis, each) != along or not same_extent(each.shape[along], xs[0].shape[along]):
            message = (
                f"{shown(xs[0])} and {shown(each)}, but associative_scan needs axis {axis} alike in both"
            )
            raise ShapeError(located(message))

    def nested(tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return map_leaves(lambda _: next(remaining), elems)

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        returned = fn(nested(earlier), nested(later))
        results = [
            as_tensor(each, "a combined value") for each in leaves_like(elems, returned, "a combined value")
        ]
        for result, like in zip(results, later, strict=True):
            if result.dtype != like.dtype or not same_shape(result.shape, like.shape):
                wanted, got = (f"{each.dtype} {format_shape(each.shape)}" for each in (like, result))
                raise ShapeError(
                    located(f"the function of associative_scan must turn {wanted} into the same, not {got}")
                )
        return results

    results = scan_by(
        combine, [flip(each, along) if reverse else each for each in xs], along, "associative_scan"
    )
    return nested([flip(each, along) if reverse else each for each in results])


def scan_by(combine: Combine, xs: Sequence[Tensor], along: int, name: str) -> Sequence[Tensor]:
    """Scan in blocks where there is little else to run in parallel, and otherwise step by step."""
    plain = _in_turn(combine, xs, along, name)
    results = in_blocks(combine, xs, along, name) if is_worth_blocks(xs[0], along, _ENOUGH_ROWS) else plain
    # Which of the two it is depends on the sizes that are known, and their summary does not.
    return [
        copy(each).op.revised(summary=("scan", (twin,))).output(0)
        for each, twin in zip(results, plain, strict=True)
    ]


def is_worth_blocks(x: Tensor, along: int, enough_rows: int) -> bool:
    length = fold.index(x.shape[along])
    is_unknown = any(size.hint is None for size in length.free)
    return (is_unknown or typical_size([length]) >= SHORTEST_BLOCKED) and 0 < typical_size(
        replaced(x.shape, along)
    ) < enough_rows


def _in_turn(combine: Combine, xs: Sequence[Tensor], along: int, name: str) -> Sequence[Tensor]:
    def before(state: Tensor) -> Tensor:
        return compute(state.shape, lambda *i: state(*replaced(i, along, i[along] - 1)), f"{name}_before")

    def first(x: Tensor) -> Tensor:
        return compute(replaced(x.shape, along, fold.minimum(x.shape[along], 1)), x, f"{name}_first")

    if same_extent(xs[0].shape[along], 1):
        return xs
    states = [placeholder(each.shape, each.dtype, f"{name}_state") for each in xs]
    updates = [copy(each) for each in combine([before(each) for each in states], xs)]
    return scan_states([first(each) for each in xs], updates, states, name, along)


def in_blocks(
    combine: Combine, xs: Sequence[Tensor], along: int, name: str, levels: int = _SYMBOLIC_LEVELS
) -> Sequence[Tensor]:
    """Scan each block alone, then the blocks' totals, and give each block the total of those before it."""
    length = xs[0].shape[along]
    count = as_extent(fold.ceil_divide(fold.index(length), BLOCK), name)

    def cut(x: Tensor) -> Tensor:
        def element(*i: Expr) -> Expr:
            position = i[along] * BLOCK + i[along + 1]
            return fold.select(
                position < length, x(*i[:along], position, *i[along + 2 :]), fold.const(0, x.dtype)
            )

        return compute(replaced(x.shape, along, count, BLOCK), element, f"{name}_blocks")

    def last(x: Tensor) -> Tensor:
        shape = replaced(x.shape, along + 1)
        return compute(shape, lambda *i: x(*i[: along + 1], BLOCK - 1, *i[along + 1 :]), f"{name}_totals")

    def before(total: Tensor, like: Tensor) -> Tensor:
        def element(*i: Expr) -> Expr:
            return fold.select(i[along] > 0, total(*i[:along], i[along] - 1, *i[along + 2 :]), like(*i))

        return compute(like.shape, element, f"{name}_offsets")

    def joined(x: Tensor, local: Tensor, whole: Tensor) -> Tensor:
        def element(*i: Expr) -> Expr:
            at = replaced(i, along, i[along] // BLOCK, i[along] % BLOCK)
            return fold.select(at[along] > 0, whole(*at), local(*at))

        return compute(x.shape, element, name)

    locals_ = _in_turn(combine, [cut(each) for each in xs], along + 1, f"{name}_local")
    totals: Sequence[Tensor] = [last(each) for each in locals_]
    again = count >= SHORTEST_BLOCKED if isinstance(count, int) else levels > 1
    totals = (
        in_blocks(combine, totals, along, name, levels - 1)
        if again
        else _in_turn(combine, totals, along, name)
    )
    wholes = combine([before(*pair) for pair in zip(totals, locals_, strict=True)], locals_)
    return [joined(*each) for each in zip(xs, locals_, wholes, strict=True)]
