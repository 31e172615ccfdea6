"""The rewrite "sparse_sums": sum over the points of a scatter, and not over its result, which is mostly zero.

The gradient of ``(a @ b.T)[rows, columns]`` scatters into a matrix, and then multiplies that by ``b``. This
gives what one would write by hand: each point adds one row of ``b`` to the result.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence

from tedsl.analysis.access import axes_in, is_sparse, nonunit, whole_axis
from tedsl.autodiff.stages import Frame
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS
from tedsl.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Binary,
    Call,
    Cast,
    Checked,
    Const,
    Expr,
    Has,
    Read,
    Reduce,
    Select,
)
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import post_order, reads, rewrite_all, substitute, substitute_all, with_operands
from tedsl.lang import reducers
from tedsl.lang.scatter import scatter_add
from tedsl.lang.tensor import ComputeOp, Operation, ScatterOp, Tensor
from tedsl.rewrite.edit import Edit

_MOST_MASKS = 6
_LARGEST_FORMULA = 400

_Terms = dict[Read | None, Expr]
"""A sum, with one term for each read of a scatter, and one under None for the rest. Zeros are left out."""


class _NotLinear(Exception):
    pass


def sparse_sums(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    formulas: dict[Operation, Sequence[Expr]] = {}

    def expanded(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or node.tensor.op not in formulas:
            return None
        op = node.tensor.op
        return substitute(
            formulas[op][node.tensor.value_index], dict(zip(op.axis, node.indices, strict=True))
        )

    for old, op in edit.stages():
        sources = [read.tensor for read in op.reads if _is_scatter(read) or read.tensor.op in formulas]
        if not sources:
            continue
        body = rewrite_all(op.body, expanded, lambda node: node.has & Has.READ)
        if len(post_order(body)) > _LARGEST_FORMULA:
            continue
        if op.reduction is None:
            if any(len(nonunit(op.axis)) <= each.ndim for each in sources):
                formulas[op] = body
        elif (
            len(body) == 1 and isinstance(body[0], Reduce) and (new := _over_points(op, body[0])) is not None
        ):
            edit.rewrite(old, (new,))
    return edit.finish(carry_conditions=True)


def _is_scatter(node: Expr) -> bool:
    """Whether ``node`` reads a sum of few values into many zeros."""
    if not isinstance(node, Read) or not isinstance(op := node.tensor.op, ScatterOp) or op.operator != "+":
        return False
    from_zero = isinstance(op.base.op, ComputeOp) and _is_zero(op.base.op.body[0])
    return from_zero and node.dtype in FLOATS and is_sparse((*op.axis, *op.reduce_axis), op.shape)


def _is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0


def _masks(value: Expr) -> dict[Expr, Read]:
    """Return the tests of whether a scatter has visited an element, as the gradient of a gather has them."""
    found: dict[Expr, Read] = {}
    for node in post_order((value,)):
        match node:
            case Binary("<", zero, Read() as count) if _is_zero(zero) and _is_scatter(count):
                if isinstance(one := count.tensor.op.value, Const) and one.value > 0:
                    found[node] = count
    return found


def _given(value: Expr, tests: Iterable[Expr], outcome: Expr) -> Expr:
    return rewrite_all((value,), done=dict.fromkeys(tests, outcome))[0]


def _over_points(op: ComputeOp, reduction: Reduce) -> Expr | None:
    (term,), where, axes = reduction.values, reduction.where, (*op.axis, *reduction.axes)
    nothing = fold.const(0, term.dtype)
    whole = fold.select(where, term, nothing)
    masks, scatters = _masks(whole), list(filter(_is_scatter, reads((whole,))))
    if len(masks) > _MOST_MASKS or any(axis.extent.has & Has.AXIS for axis in axes):
        return None
    if any(_place(read) is None for read in scatters):
        return None
    # This is exact wherever no scatter has been.
    rest_where, rest = (_given(each, masks, FALSE) for each in (where, term))
    rest_where, rest = rewrite_all((rest_where, rest), done={x: fold.const(0, x.dtype) for x in scatters})
    is_empty = rest_where is FALSE or _is_zero(rest)
    if term.dtype == BOOL and reduction.reducer is reducers.max.typed((BOOL,)):
        tests = {read: _given(whole, (mask,), TRUE) for mask, read in masks.items()}
        if any(map(_is_scatter, reads((_given(whole, masks, FALSE), *tests.values())))):
            return None
        if not is_empty and any(test is not TRUE for test in tests.values()):
            return None
        parts = [_added(op, axes, read, fold.cast(test, "float32")) > 0 for read, test in tests.items()]
        combine = operator.or_
    elif term.dtype in FLOATS and reduction.reducer.operator == "+":
        try:
            if not _rest_ignores(masks, whole, rest_where):
                return None
            terms = {read: _terms(_given(whole, _implied(masks, read), TRUE)).get(read) for read in scatters}
        except _NotLinear:
            return None
        parts = [_added(op, axes, read, each) for read, each in terms.items() if each is not None]
        combine = operator.add
    else:
        return None
    if not is_empty:
        frame = Frame(op.axis, op.name, op.location)
        parts.append(frame.reduce(reduction.reducer, rest, reduction.axes, rest_where, "_dense"))
    return functools.reduce(combine, parts) if parts else None


def _terms(value: Expr) -> _Terms:
    """Split a formula that is linear in the scatters that it reads."""
    known: dict[Expr, _Terms] = {}

    def is_plain(node: Expr) -> bool:
        return known[node].keys() <= {None}

    masks = _masks(value)
    for node in post_order((value,), lambda node: node not in masks):
        match node:
            case Read() if _is_scatter(node):
                known[node] = {node: node}
            case Binary("+" | "-", a, b) | Select(_, a, b) if node.dtype in FLOATS:
                tests, zero = node.operands[:-2], fold.const(0, node.dtype)
                if not all(test in masks or is_plain(test) for test in tests):
                    raise _NotLinear
                known[node] = {
                    key: _joined(node, tests, known[a].get(key, zero), known[b].get(key, zero))
                    for key in known[a] | known[b]
                }
            case Binary("*", a, b) if node.dtype in FLOATS and (not known[a] or not known[b]):
                known[node] = {}
            case Binary("*" | "/", a, b) if node.dtype in FLOATS and is_plain(b):
                known[node] = {key: with_operands(node, (each, b)) for key, each in known[a].items()}
            case Binary("*", a, b) if node.dtype in FLOATS and is_plain(a):
                known[node] = {key: a * each for key, each in known[b].items()}
            case Call("negate", (a,)):
                known[node] = {key: -each for key, each in known[a].items()}
            case Cast(value=a) if node.dtype in FLOATS and a.dtype in FLOATS:
                known[node] = {key: fold.cast(each, node.dtype) for key, each in known[a].items()}
            case _ if all(each in masks or is_plain(each) for each in node.operands):
                known[node] = {} if _is_zero(node) else {None: node}
            case _:
                raise _NotLinear
    return known[value]


def _joined(node: Expr, tests: Sequence[Expr], a: Expr, b: Expr) -> Expr:
    if isinstance(node, Binary) and (_is_zero(b) or (_is_zero(a) and node.operator == "+")):
        return a if _is_zero(b) else b
    return with_operands(node, (*tests, a, b))


def _rest_ignores(masks: Mapping[Expr, Read], whole: Expr, where: Expr) -> bool:
    """Whether the term that reads no scatter is the same, whichever scatters have visited an element."""
    cases = [] if isinstance(where, Const) else [((where,), TRUE), ((where, *_disjuncts(where)), FALSE)]
    for tests, outcome in cases or [((), TRUE)]:
        found = set()
        for outcomes in itertools.product((FALSE, TRUE), repeat=len(masks)):
            (value,) = rewrite_all((whole,), done=dict(zip(masks, outcomes, strict=True)))
            found.add(_terms(_given(value, tests, outcome)).get(None))
        if len(found) > 1:
            return False
    return True


def _disjuncts(test: Expr) -> list[Expr]:
    if isinstance(test, Binary) and test.operator == "|":
        return _disjuncts(test.left) + _disjuncts(test.right)
    return [test]


def _place(read: Read) -> dict[Axis, Expr] | None:
    """Return the value of some of the reader's axes at each point of the scatter that it reads."""
    place: dict[Axis, Expr] = {}
    indices, shape = read.tensor.op.indices, list(map(fold.index, read.tensor.shape))
    dimension = 0
    while dimension < len(indices):
        axis, index = whole_axis(read, dimension), indices[dimension]
        match read.indices[dimension : dimension + 2]:
            case Binary("//", Axis() as row, m), Binary("%", same, n) if (
                row is same and m is n is shape[dimension + 1] and _counts_to(row, shape[dimension] * m)
            ):
                dimension += 1
                axis, index = row, index * m + indices[dimension]
        if axis is not None and axis not in place:
            place[axis] = index
        elif index is not ZERO or read.indices[dimension] is not ZERO:
            return None
        dimension += 1
    return place


def _implied(masks: Mapping[Expr, Read], read: Read) -> list[Expr]:
    """Return the masks of the scatters that have the same points as the one that ``read`` reads."""
    own = read.tensor.op
    points = (*own.axis, *own.reduce_axis)

    def described(other: Read) -> tuple[Expr, ...]:
        op = other.tensor.op
        axes = (*op.axis, *op.reduce_axis)
        values = substitute_all((op.where, *op.indices), dict(zip(axes, points, strict=False)))
        plain = rewrite_all(values, lambda node: node.index if isinstance(node, Checked) else None)
        return *plain, *other.indices, *(bound for axis in axes for bound in axis.dom)

    def is_alike(count: Read) -> bool:
        return all(a is b for a, b in itertools.zip_longest(described(count), described(read)))

    return [mask for mask, count in masks.items() if is_alike(count)]


def _added(op: ComputeOp, axes: Sequence[Axis], read: Read, term: Expr) -> Expr:
    """Return, at the axes of ``op``, the sum of ``term`` over the points of a scatter."""
    source, place = read.tensor.op, _place(read)
    assert place is not None
    points = (*source.axis, *source.reduce_axis)
    frame = Frame(points, f"{op.name}_term", op.location)
    known: dict[Expr, Expr] = {read: source.value}
    for other in reads((term,)):
        # A large tensor gets a stage that gathers from it, for "sum_gathers" to find.
        is_large = is_sparse(points, other.tensor.shape) and set(axes_in(other)) == place.keys()
        if other is not read and is_large and _is_whole(other):
            zero = fold.const(0, other.dtype)
            known[other] = frame.stage(fold.select(source.where, substitute(other, place), zero))
    value = substitute(rewrite_all((term,), done=known)[0], place)
    indices = substitute_all(op.axis, place)
    every = (*points, *(axis for axis in axes if axis not in place))
    solved = [_solved(index, axis) for index, axis in zip(indices, op.axis, strict=True)]
    kept = {point: value for each in solved for point, value in each.items()}
    summed = [axis for axis in every if axis not in kept]
    if not all(solved) or len(kept) < sum(map(len, solved)):
        total = scatter_add(op.shape, every, indices, value, source.where, f"{op.name}_sparse", op.location)
        return Read(total, op.axis)
    facts = Facts().over((*op.axis, *summed))
    value, where = simplify_all(substitute_all((value, source.where), kept), facts)
    frame = Frame(op.axis, op.name, op.location)
    if not summed:
        return frame.stage(fold.select(where, value, fold.const(0, value.dtype)), "_sparse")
    return frame.reduce(reducers.sum.typed((value.dtype,)), value, summed, where, "_sparse")


def _solved(index: Expr, axis: Axis) -> dict[Axis, Expr]:
    """If ``index`` takes each value of ``axis`` once, return the point at which it does."""
    if isinstance(index, Axis):
        return {index: axis} if _counts_to(index, axis.extent) else {}
    match index:
        case Binary("+", Binary("*", Axis() as outer, width), Axis() as inner) if outer is not inner:
            if outer.dom.min is ZERO and _counts_to(inner, width) and _counts_to(axis, outer.extent * width):
                return {outer: axis // width, inner: axis % width}
    return {}


def _is_whole(read: Read) -> bool:
    return all(whole_axis(read, dimension) is not None for dimension in range(len(read.indices)))


def _counts_to(index: Expr, extent: Expr) -> bool:
    return isinstance(index, Axis) and index.dom.min is ZERO and simplify(index.extent - extent) is ZERO
