"""The rewrite "plain_products": make a large sum of products the kind that a library or a matrix unit takes.

That is a sum of two tensors' products, with no other factor and no condition on its terms. Gradients
often have both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tedsl.autodiff.terms import all_in_turn
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Has,
    Range,
    Read,
    Reduce,
    Select,
)
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import reads, substitute
from tedsl.lang import tag
from tedsl.lang.declare import as_extent
from tedsl.lang.reducers import comm_reducer
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit

_LEAST_SIDE = 16
"""Of the rows, the columns and the depth. A smaller product gains nothing."""
_LEAST_MULTIPLICATIONS = 2**28
_SYMBOLIC_EXTENT = 2048
_PLAIN_SUM = comm_reducer(lambda a, b: a - -b, lambda dtype: 0, "sum")
"""Unlike ``+``, it is never emptied into a float64 total, so a loop with no terms has no work."""


class Product(NamedTuple):
    """A stage that sums ``left * right``, times ``scales`` for each result and ``weights`` for each term."""

    op: ComputeOp
    reduction: Reduce
    left: Read
    right: Read
    scales: list[Expr]
    weights: list[Expr]


def plain_products(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Do so for float32 and float64, where that changes nothing but the order of rounding."""
    edit, stages = Edit(outputs), Stages()
    for old, op in edit.stages():
        product = product_of(op)
        if product and product.left.dtype in ("float32", "float64"):
            large = _volume((*op.axis, *op.reduce_axis)) >= _LEAST_MULTIPLICATIONS
            if large and (body := made_plain(product, stages, lambda read: read, exactly=True)) is not None:
                edit.rewrite(old, (body,))
    return edit.finish()


def product_of(op: ComputeOp) -> Product | None:
    reduction = op.reduction
    if reduction is None or reduction.reducer.operator != "+" or reduction.dtype not in FLOATS:
        return None
    factors, pending = [], list(reduction.values)
    while pending:
        match pending.pop():
            case Binary("*", left, right):
                pending += right, left
            case factor:
                factors.append(factor)
    summed, spatial = set(reduction.axes), set(op.axis)
    scales = [each for each in factors if summed.isdisjoint(each.free)]
    terms = [each for each in factors if not summed.isdisjoint(each.free)]
    weights = [each for each in terms if spatial.isdisjoint(each.free)]
    match [each for each in terms if not spatial.isdisjoint(each.free)]:
        case [Read() as a, Read() as b]:
            shared = a.free & b.free
            sides = [[axis for axis in op.axis if axis in each.free - shared] for each in (a, b)]
            large = min(map(_volume, (*sides, shared & summed))) >= _LEAST_SIDE
            if large and all(_axes(each) <= shared for each in weights):
                return Product(op, reduction, a, b, scales, weights)
    return None


def made_plain(
    product: Product, stages: Stages, prepared: Callable[[Read], Read], exactly: bool
) -> Expr | None:
    """Return a new body for the product's stage, whose factors have been ``prepared``.

    A condition that both factors can see makes them both 0. One that differs between results can make only
    one of them 0, which would not keep out the other's infinities. Unless ``exactly``, those become 0 too,
    and the results that use one are summed again, term by term, in a stage that skips all others.
    """
    op, reduction, a, b, scales, weights = product
    axes = (*op.axis, *reduction.axes)
    facts, zero = Facts().over(axes), fold.const(0, reduction.dtype)
    if any(axis.dom.min is not ZERO or axis.extent.has & Has.AXIS for axis in axes):
        return None
    conditions = [each for each in _conjuncts(reduction.where) if not _always_holds(each, facts)]
    if (conditions or scales or weights) and not all(_is_safe(x, facts) for x in (a, b, *scales, *weights)):
        return None
    outside = [each for each in conditions if each.free.isdisjoint(reduction.axes) and _is_safe(each, facts)]
    shared = [each for each in conditions if each not in set(outside) and _axes(each) <= a.free & b.free]
    # A bound on the summed axis only shortens its loop, but a mask may need it to stay inside its tensor.
    bounds = [each for each in shared if not each.has & Has.READ]
    within = facts.assuming(fold.conjunction(bounds))
    masks = [each for each in shared if each.has & Has.READ and _is_safe(each, within)]
    accounted = len(outside) + len(bounds) + len(masks)
    masks = masks if all(_is_safe(each, facts) for each in masks) else [*bounds, *masks]
    if weights:
        smaller = min(a, b, key=lambda each: _volume(each.free))
        weighted = stages.read(math.prod(weights, start=smaller), smaller, "weighted")
        a, b = (weighted, b) if smaller is a else (a, weighted)
    left, right, result, again = prepared(a), prepared(b), Read(op.output(0), op.axis), None
    if accounted < len(conditions):
        left, right = (left, right) if _axes(reduction.where) <= a.free else (right, left)
        if exactly or not _axes(reduction.where) <= left.free:
            return None
        right = stages.masked(right, masks)
        # A dropped term is marked by -0.0. Adding 0 turns any other zero into 0.0.
        left = prepared(stages.read(fold.select(reduction.where, left + zero, -zero), left, "masked"))
        is_dropped = (left == 0) & (fold.call("copysign", 1, left) < 0)
        summed = [axis for axis in reduction.axes if axis in right.free]
        is_doubtful = stages.summed(right * zero, summed, reduction, right) != 0
        term = fold.select(is_dropped, zero, left * right)
        where, reducer = all_in_turn((is_doubtful, *bounds)), _PLAIN_SUM.typed((reduction.dtype,))
        again = stages.read(Reduce(reducer, (term,), reduction.axes, where, 0), result, "again", tag.FALLBACK)
        right = stages.read(fold.select(abs(right) < math.inf, right, zero), right, "finite")
    else:
        left, right = stages.masked(left, masks), stages.masked(right, masks)
    total: Expr = Reduce(reduction.reducer, (left * right,), reduction.axes, fold.conjunction(bounds), 0)
    if not scales and not outside and again is None:
        return total
    total = stages.read(total, result, "sum")
    if again is not None:
        total = fold.select(is_doubtful, again, total)
    return fold.select(fold.conjunction(outside), math.prod(scales, start=total), zero)


class Stages:
    """Makes a stage of a value. Equal values get one stage, whichever axes they were written in."""

    def __init__(self) -> None:
        self._axes: dict[tuple[int, Expr], Axis] = {}
        self._made: dict[Expr, Tensor] = {}

    def read(self, value: Expr, like: Read, suffix: str, kind: str | None = None) -> Read:
        """The stage has the axes of ``value``, in the order in which ``like`` has them."""
        ordered = (sorted(_axes(index), key=lambda axis: axis.serial) for index in like.indices)
        used = [
            axis for axis in dict.fromkeys(axis for each in ordered for axis in each) if axis in value.free
        ]
        own = tuple(
            self._axes.setdefault((k, axis.extent), Axis("ijlmnpqrstuvwxyz"[k], Range(ZERO, axis.extent)))
            for k, axis in enumerate(used)
        )
        body = substitute(value, dict(zip(used, own, strict=True)))
        if body not in self._made:
            name = f"{like.tensor.name}.{suffix}"
            self._made[body] = ComputeOp(
                name=name,
                shape=tuple(as_extent(axis.extent, name) for axis in own),
                dtypes=(body.dtype,),
                tag=kind or (tag.COMM_REDUCE if body.has & Has.REDUCE else tag.INJECTIVE),
                location=like.tensor.op.location,
                axis=(fresh := tuple(Axis(axis.name, axis.dom) for axis in own)),
                body=(substitute(body, dict(zip(own, fresh, strict=True))),),
            ).output(0)
        return Read(self._made[body], tuple(used))

    def masked(self, read: Read, masks: Sequence[Expr]) -> Read:
        """Each of ``masks`` is evaluated only where those before it hold."""
        if all(_is_zero_without(read, each) for each in masks):
            return read
        value: Expr = read
        for mask in reversed(masks):
            value = fold.select(mask, value, fold.const(0, read.dtype))
        return self.read(value, read, "masked")

    def summed(self, value: Expr, over: Sequence[Axis], model: Reduce, like: Read) -> Read:
        terms = tuple(Axis(axis.name, axis.dom, "reduce") for axis in over)
        term = substitute(value, dict(zip(over, terms, strict=True)))
        return self.read(Reduce(model.reducer, (term,), terms, TRUE, 0), like, "not_finite")


def _axes(value: Expr) -> frozenset[Axis]:
    return frozenset(each for each in value.free if isinstance(each, Axis))


def _volume(axes: Iterable[Expr]) -> int:
    extents = [axis.extent for axis in axes if isinstance(axis, Axis)]
    return math.prod(each.value if isinstance(each, Const) else _SYMBOLIC_EXTENT for each in extents)


def _conjuncts(condition: Expr) -> list[Expr]:
    """Also take apart the lazy form, ``second if first else False``."""
    parts: list[Expr] = []
    for part in fold.conjuncts(condition):
        lazy = isinstance(part, Select) and part.otherwise is FALSE
        parts += [each for side in part.operands[:2] for each in _conjuncts(side)] if lazy else [part]
    return parts


def _always_holds(condition: Expr, facts: Facts) -> bool:
    """Whether its alternatives cover every index, as those of the gradient of two slices do."""
    pending = [condition]
    while pending:
        match pending.pop():
            case Binary("|", first, second):
                pending += first, second
            case option if not option.has & Has.READ:
                if facts.proves(option := simplify(option, facts)):
                    return True
                facts = facts.assuming(~option)
    return False


def _is_safe(value: Expr, facts: Facts) -> bool:
    """Whether ``value`` can be evaluated at every index, without the conditions that stand around it."""
    return not value.has & Has.CHECKED and all(
        facts.proves(simplify((index >= 0) & (index < extent), facts))
        for read in reads((value,))
        for index, extent in zip(read.indices, read.tensor.shape, strict=True)
    )


def _is_zero_without(value: Expr, condition: Expr) -> bool:
    while True:
        match value:
            case Cast(_, inner) | Call("round_to_storage", (inner,)):
                value = inner
            case Select(test, inner, Const(0)):
                if simplify(condition) in {simplify(each) for each in _conjuncts(test)}:
                    return True
                value = inner
            case Read(tensor, indices) if isinstance(op := tensor.op, ComputeOp) and op.reduction is None:
                value = substitute(op.body[tensor.value_index], dict(zip(op.axis, indices, strict=True)))
            case _:
                return False
