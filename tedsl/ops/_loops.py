"""Loops whose body is written once, on whole tensors, and compiled once however often it runs."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.autodiff.batching import Batch, Element, dependents
from tedsl.autodiff.controls import copy
from tedsl.autodiff.trees import leaves, leaves_like, map_leaves
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import INTEGERS
from tedsl.ir.expr import Expr
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_extent, placeholder
from tedsl.lang.scan import scan_states
from tedsl.lang.tensor import (
    ComputeOp,
    Extent,
    Tensor,
    format_shape,
    refuse_outdated,
    same_extent,
    same_shape,
)
from tedsl.ops._arguments import as_tensor, is_integer, shown
from tedsl.ops._closures import unchanged_surroundings
from tedsl.ops._creation import arange, zeros

_CUSTOM_GRADIENT = "{} has a custom gradient, and is called in a step of a loop; put it around the whole loop"
_GUESSES: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("_GUESSES", default=None)
"""While a loop finds the dtypes of its plain numbers: the inits that loops inside it have had to convert."""


def scan(
    step: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run ``carry, y = step(carry, x)`` for each ``x`` along the first axis of ``xs``, from ``init``.

    Return the last carry, and every ``y`` stacked along a new first axis. Each of these may be a tuple,
    list or dict of tensors, or None. ``step`` is traced once.
    """
    if not callable(step) or isinstance(step, Tensor):
        raise DTypeError(located(f"scan takes the step function first, not {type(step).__name__}"))
    xs = map_leaves(lambda each: as_tensor(each, "each of the xs of scan"), xs)
    count = _count(leaves(xs), length)
    x = map_leaves(lambda each: placeholder(each.shape[1:], each.dtype, each.name), xs)
    starts, carries, afters, y = _traced(step, init, x)
    results = [*afters, *leaves(y)]

    def position(index: Expr) -> Expr:
        """Map a step's number to its place in ``xs``, or back."""
        return count - 1 - index if reverse else index

    # What depends on xs alone is computed for all the steps at once, unless a schedule moves it in.
    carried = dependents(results, carries)
    inputs = Batch((count,), "t", dict(zip(leaves(x), leaves(xs), strict=True)), _CUSTOM_GRADIENT)
    inputs.repeat([op for op in dependents(results, leaves(x)) if op not in set(carried)])
    varying = {*carries, *(tensor for op in carried for tensor in op.outputs)}
    if varying.isdisjoint(leaves(y)) and not carries:
        return init, map_leaves(inputs.whole, y)

    emitted = [each for each in dict.fromkeys(leaves(y)) if each in varying - {*carries, *afters}]
    starts += [zeros(each.shape, each.dtype) for each in emitted]
    updated = [*afters, *emitted]
    names = [*(each.name for each in carries), *(each.name for each in emitted)]
    states = [
        placeholder((count + 1, *each.shape), each.dtype, name)
        for each, name in zip(starts, names, strict=True)
    ]
    earlier = {each: _at(whole, lambda t: position(t - 1)) for each, whole in inputs.elements.items()}
    earlier |= {each: _at(state, lambda t: t - 1) for each, state in zip(carries, states, strict=False)}
    cell = Batch((count + 1,), "t", earlier, _CUSTOM_GRADIENT)
    cell.repeat(carried)
    updates: list[Tensor] = []
    for each in updated:
        update = cell.whole(each)
        is_plain = isinstance(update.op, ComputeOp) and update.op.gradient_rule is None
        updates.append(update if is_plain and update not in set(updates) else copy(update))
    firsts = [_view(each.shape, 1, lambda _, *i, each=each: each(*i), f"{each.name}_init") for each in starts]
    scanned = scan_states(firsts, updates, states, "scan", 0)

    def stacked(each: Tensor) -> Tensor:
        if each not in varying:
            return inputs.whole(each)
        after = dict(zip(updated, scanned, strict=True)).get(each)
        whole, ahead = (dict(zip(carries, scanned, strict=False))[each], 0) if after is None else (after, 1)
        return _view(each.shape, count, _at(whole, lambda t: position(t) + ahead), f"{each.name}_stacked")

    lasts = (
        compute(each.shape, lambda *i, whole=whole: whole(count, *i), f"{each.name}_last")
        for each, whole in zip(carries, scanned, strict=False)
    )
    return map_leaves(lambda _: next(lasts), init), map_leaves(stacked, y)


def fori_loop(lower: Any, upper: Any, body: Callable[[Tensor, Any], Any], init: Any) -> Any:
    """Return the carry after ``carry = body(i, carry)`` for each ``i`` in ``range(lower, upper)``."""
    for bound in lower, upper:
        if not (is_integer(bound) or (isinstance(bound, Expr) and bound.dtype in INTEGERS)):
            raise DTypeError(
                located(
                    f"the bounds of fori_loop must be integers or sizes, not {bound!r}. To stop at a step "
                    "that data decides, run them all, and keep the carry with ops.where"
                )
            )
    if not callable(body) or isinstance(body, Tensor):
        raise DTypeError(located(f"fori_loop takes the body function third, not {type(body).__name__}"))
    with unchanged_surroundings(body):
        return scan(lambda carry, i: (body(i, carry), None), init, arange(lower, upper))[0]


def _at(tensor: Element, index: Callable[[Expr], Expr]) -> Element:
    return lambda t, *i: tensor(index(t), *i)


def _view(shape: Sequence[Extent], steps: Extent, element: Element, name: str) -> Tensor:
    return compute((steps, *shape), element, name)


def _count(xs: Sequence[Tensor], length: Any) -> Extent:
    if length is None and not xs:
        raise ShapeError(located("scan has no xs to count its steps by; give length="))
    for each in xs:
        if not each.ndim:
            raise ShapeError(located(f"{shown(each)}, so scan has no first axis to run along"))
    count = xs[0].shape[0] if length is None else as_extent(length, "scan")
    for each in xs:
        if not same_extent(each.shape[0], count):
            by = shown(xs[0]) if length is None else f"its length is {count}"
            raise ShapeError(
                located(f"scan runs along the first axis of each of xs: {by}, but {shown(each)}")
            )
    return count


def _traced(
    step: Callable[[Any, Any], Any], init: Any, x: Any
) -> tuple[list[Tensor], list[Tensor], list[Tensor], Any]:
    """Return the leaves of the first carry, of the carry before a step and of that after it, and ``y``.

    A plain number in ``init`` takes the dtype that the step gives it.
    """
    given = leaves(init)
    starts = [as_tensor(each, "each part of the init of a loop") for each in given]
    is_plain, outer = [isinstance(each, fold.SCALAR_TYPES) for each in given], _GUESSES.get()
    for attempts_left in range(len(given), -1, -1):
        carries = [placeholder(each.shape, each.dtype, "carry") for each in starts]
        remaining = iter(carries)
        carry = map_leaves(lambda _, remaining=remaining: next(remaining), init)  # type: ignore[misc]
        guessed: list[Tensor] = []
        token = _GUESSES.set(guessed if any(is_plain) and attempts_left else outer)
        try:
            with unchanged_surroundings(step):
                returned = step(carry, x)
        finally:
            _GUESSES.reset(token)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DTypeError(
                located("the step of scan must return a pair (carry, y); for no output, return (carry, None)")
            )
        afters = [
            as_tensor(each, "each part of a loop's carry")
            for each in leaves_like(init, returned[0], "a loop's carry")
        ]
        for each in (*afters, *leaves(returned[1])):
            if isinstance(each, Tensor):
                refuse_outdated(each)
        changed = [k for k, each in enumerate(starts) if each.dtype != afters[k].dtype]
        loose = [k for k in changed if is_plain[k] or outer is not None]
        if not (loose or guessed) or not attempts_left:
            break
        for k in loose:
            if is_plain[k]:
                dtype = fold.unify(given[k], afters[k](*[0] * afters[k].ndim))[0].dtype
                starts[k] = compute(
                    (), lambda k=k, dtype=dtype: fold.unify(given[k], fold.const(0, dtype))[0]
                )
            elif outer is not None:
                starts[k] = starts[k].astype(afters[k].dtype)
                outer.append(starts[k])
    for start, after in zip(starts, afters, strict=True):
        if not same_shape(start.shape, after.shape):
            raise ShapeError(
                located(
                    f"a loop's carry must keep its shape, but {start.name!r} starts as "
                    f"{format_shape(start.shape)}, and the step makes it {format_shape(after.shape)}; "
                    "start from that shape, as with ops.broadcast_to"
                )
            )
        if start.dtype != after.dtype:
            raise DTypeError(
                located(
                    f"a loop's carry must keep its dtype, but {start.name!r} starts as {start.dtype}, and "
                    f"the step makes it {after.dtype}; convert one of them with astype"
                )
            )
    return starts, carries, afters, map_leaves(lambda each: as_tensor(each, "a step's output"), returned[1])
