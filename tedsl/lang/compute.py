"""``compute``: define a tensor by a formula for one element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tedsl.errors import DTypeError, Location, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, ZERO, Axis, Const, Expr, Has, Range, Read, Reduce, Role
from tedsl.ir.facts import Facts
from tedsl.ir.interval import interval
from tedsl.ir.paths import path_condition, paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, substitute_all, with_operands
from tedsl.lang import tag as tags
from tedsl.lang.accesses import guard_accesses
from tedsl.lang.declare import as_shape, check_name, exact_quotients
from tedsl.lang.tensor import IN_FORMULA, ComputeOp, Extent, Shape, as_scalar
from tedsl.lang.wrapping import wrap_overflows

_AXIS_NAMES = "ijlmpqrsuvwabcde"
_VARIADIC = 0x04


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute", tag: str = "") -> Any:
    """Return the tensor whose element at ``i, j, ...`` is ``fcompute(i, j, ...)``.

    If ``fcompute`` returns a tuple, so does this: one tensor for each value.
    """
    shape, exact = exact_quotients(shape, check_name(name))
    shape = as_shape(shape, name)
    names = axis_names(fcompute, shape, name)
    axes = spatial_axes(shape, names)
    outside = IN_FORMULA.set(True)
    try:
        returned = fcompute(*axes)
    finally:
        IN_FORMULA.reset(outside)
    several = isinstance(returned, tuple | list)
    if several and not returned:
        raise ShapeError(located(f"the function of {name!r} returned no values"))
    op = define(axes, returned if several else (returned,), name, tag or tags.SCOPE.get())
    op = op.revised(conditions=(*exact, *op.conditions)) if exact else op
    return op.outputs if several else op.output(0)


def spatial_axes(shape: Sequence[Extent], names: Sequence[str] = _AXIS_NAMES) -> tuple[Axis, ...]:
    """Return fresh axes that cover ``shape``."""
    return tuple(
        Axis(name, Range(ZERO, fold.index(extent))) for name, extent in zip(names, shape, strict=False)
    )


def define(
    axes: Sequence[Axis],
    values: Sequence[Any],
    name: str,
    tag: str = "",
    location: Location | None = None,
    gradient_rule: Any = None,
) -> ComputeOp:
    """Return the operation with ``values`` at ``axes``, which must be fresh ``spatial_axes``.

    Reductions inside the values become stages of their own, and every read is made safe.
    """
    location = location or user_location()
    axes = tuple(axes)
    body = tuple(fold.as_expr(as_scalar(value)) for value in values)
    check_scope(body, axes, name, location)
    body = wrap_overflows(body)
    has_reduction = any(value.has & Has.REDUCE for value in body)
    whole = _is_one_reduction(body)
    if whole:
        body = _rectangular(body, axes, name)
    if has_reduction:
        body = lift_reductions(body, axes, name, location, keep_roots=whole)
    first = body[0]
    reduce_axes = first.axes if isinstance(first, Reduce) else ()
    body, conditions = guard_accesses(body, (*axes, *reduce_axes), name, location)
    op = ComputeOp(
        name=name,
        shape=tuple(axis.extent.value if isinstance(axis.extent, Const) else axis.extent for axis in axes),
        dtypes=tuple(value.dtype for value in body),
        tag=check_name(tag),
        location=location,
        conditions=conditions,
        axis=axes,
        body=body,
        gradient_rule=gradient_rule,
    )
    _check_tag(op, has_reduction)
    return op


def axis_names(function: Callable[..., Any], shape: Shape, name: str, skipped: int = 0) -> Sequence[str]:
    """Return the names of the parameters after the first ``skipped``, followed by spare ones."""
    if not callable(function):
        raise DTypeError(located(f"{name!r} needs a function from indices to a value, not {function!r}"))
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__self__") or hasattr(function, "__wrapped__"):
        return _AXIS_NAMES
    named = code.co_varnames[skipped : code.co_argcount]
    required = len(named) - len(function.__defaults__ or ())
    if len(shape) < required or (len(shape) > len(named) and not code.co_flags & _VARIADIC):
        raise ShapeError(
            located(
                f"{name!r} has shape {shape}, so its function must take {len(shape)} indices, not {required}"
            )
        )
    return (*named, *(letter for letter in _AXIS_NAMES if letter not in named))


def check_scope(values: Sequence[Expr], axes: Sequence[Axis], name: str, location: Location | None) -> None:
    for value in values:
        for variable in value.free.difference(axes):
            if variable.role is Role.LOCAL:
                is_reduction = isinstance(variable, Axis) and variable.kind == "reduce"
                fix = (
                    "reduce over it, as with te.sum(..., axis=)"
                    if is_reduction
                    else "use only its own indices"
                )
                message = f"{name!r} uses the axis {variable.name!r}, which is not one of its own; {fix}"
                raise ShapeError(located(message, location))


def _is_one_reduction(body: Sequence[Expr]) -> bool:
    first = body[0]
    return (
        isinstance(first, Reduce)
        and len(first.values) == len(body)
        and all(
            value is Reduce(first.reducer, first.values, first.axes, first.where, index)
            for index, value in enumerate(body)
        )
    )


def _covering(axis: Axis, outer: Sequence[Axis], name: str) -> tuple[Axis, Expr]:
    """Return an axis whose range depends on no other, and the condition that picks ``axis`` out of it."""
    begin, extent = axis.dom
    if not (begin.has | extent.has) & (Has.AXIS | Has.READ):
        return axis, TRUE
    facts = Facts().over(outer)
    end = begin + extent
    match extent:
        case Expr(operands=(length, Const(0))) if extent is fold.maximum(length, 0):
            end = simplify(begin + length)
    low, high = interval(begin, outer, facts), interval(end, outer, facts)
    if low is None or high is None or (low.first.has | high.last.has) & Has.AXIS:
        raise ShapeError(
            located(
                f"the range of the axis {axis.name!r} of {name!r} depends on data; "
                "reduce over the whole axis, and choose the elements with where="
            )
        )
    wider = Axis(axis.name, Range(low.first, simplify(fold.maximum(high.last - low.first, 0))), "reduce")
    return wider, (begin <= wider) & (wider < end)


def _rectangular(body: Sequence[Expr], axes: Sequence[Axis], name: str) -> tuple[Expr, ...]:
    """Turn a reduction over a range such as ``(0, i + 1)`` into one over a box, with a condition."""
    first = body[0]
    assert isinstance(first, Reduce)
    renamed: dict[Axis, Axis] = {}
    inside: Expr = TRUE
    for axis in first.axes:
        begin, extent = substitute_all(axis.dom, renamed)
        moved = (
            axis
            if begin is axis.dom.min and extent is axis.extent
            else Axis(axis.name, Range(begin, extent), "reduce")
        )
        renamed[axis], condition = _covering(moved, (*axes, *renamed.values()), name)
        inside = inside & condition
    if inside is TRUE:
        return tuple(body)
    where, *values = rename(first.operands, renamed)
    where = inside if where is TRUE else fold.select(inside, where, False)
    return tuple(
        Reduce(first.reducer, tuple(values), tuple(renamed.values()), where, k) for k in range(len(body))
    )


def rename(roots: Sequence[Expr], values: dict[Axis, Any]) -> tuple[Expr, ...]:
    """Substitute axes, also in the ranges of the reductions that ``roots`` hold."""
    results: dict[Expr, Expr] = dict(values)  # type: ignore[arg-type]
    for node in post_order(roots, lambda node: node not in values and not node.free.isdisjoint(values)):
        if isinstance(node, Reduce):
            inner = {axis: value for axis, value in values.items() if axis in node.free}
            for axis in node.axes:
                if any(not bound.free.isdisjoint(inner) for bound in axis.dom):
                    inner[axis] = Axis(axis.name, Range(*substitute_all(axis.dom, inner)), "reduce")
            where, *operands = rename(node.operands, inner)
            axes = tuple(inner.get(axis, axis) for axis in node.axes)
            results[node] = Reduce(node.reducer, tuple(operands), axes, where, node.index)
        else:
            results[node] = with_operands(node, [results.get(operand, operand) for operand in node.operands])
    return tuple(results.get(root, root) for root in roots)


def lift_reductions(
    body: Sequence[Expr], axes: Sequence[Axis], name: str, location: Location | None, keep_roots: bool = False
) -> tuple[Expr, ...]:
    """Replace each outermost reduction by a read of a new stage, which keeps the conditions around it."""
    first = body[0]
    if keep_roots and isinstance(first, Reduce):
        if not any(operand.has & Has.REDUCE for operand in first.operands):
            return tuple(body)
        lazy = [fold.select(first.where, value, fold.const(0, value.dtype)) for value in first.values]
        where, *values = lift_reductions((first.where, *lazy), (*axes, *first.axes), name, location)
        return tuple(Reduce(first.reducer, tuple(values), first.axes, where, k) for k in range(len(body)))
    outermost = set(_outermost(body))
    paths = paths_to(body, lambda node: node.has & Has.REDUCE)
    results: dict[Expr, Expr] = {}
    stages: dict[tuple[Expr, Expr], tuple[ComputeOp, tuple[Expr, ...]]] = {}
    for node in paths:
        if node in outermost and isinstance(node, Reduce):
            usable = [
                frozenset(part for part in path if not part.has & Has.REDUCE and _in_scope(part, axes))
                for path in paths[node]
            ]
            key = Reduce(node.reducer, node.values, node.axes, node.where, 0), path_condition(usable)
            if key not in stages:
                stages[key] = _reduction_stage(node, key[1], axes, f"{name}_{node.reducer.name}", location)
            op, indices = stages[key]
            results[node] = Read(op.output(node.index), indices)
        elif not isinstance(node, Reduce):
            results[node] = with_operands(node, [results.get(operand, operand) for operand in node.operands])
    return tuple(results.get(root, root) for root in body)


def _in_scope(condition: Expr, axes: Sequence[Axis]) -> bool:
    return not any(variable.role is Role.LOCAL for variable in condition.free.difference(axes))


def _outermost(body: Sequence[Expr]) -> list[Reduce]:
    around = post_order(body, lambda node: node.has & Has.REDUCE and not isinstance(node, Reduce))
    candidates = (*body, *(operand for node in around for operand in node.operands))
    return [node for node in candidates if isinstance(node, Reduce)]


def _reduction_stage(
    reduction: Reduce, condition: Expr, axes: Sequence[Axis], name: str, location: Location | None
) -> tuple[ComputeOp, tuple[Expr, ...]]:
    """Return the stage, over just the axes that it uses, and the indices at which to read it."""

    def stage(condition: Expr) -> tuple[ComputeOp, tuple[Expr, ...]]:
        used = [axis for axis in axes if axis in reduction.free or axis in condition.free]
        fresh = spatial_axes([axis.extent for axis in used], [axis.name for axis in used])
        where = condition if reduction.where is TRUE else fold.select(condition, reduction.where, False)
        parts = [
            Reduce(reduction.reducer, reduction.values, reduction.axes, where, k)
            for k in range(len(reduction.values))
        ]
        moved = {old: new + old.dom.min for old, new in zip(used, fresh, strict=True)}
        op = define(fresh, rename(parts, moved), name, tags.COMM_REDUCE, location)
        return op, tuple(simplify(axis - axis.dom.min) for axis in used)

    # A reduction that is safe everywhere needs no condition, which could only add axes to it.
    op, indices = stage(TRUE)
    nested = any(operand.has & Has.REDUCE for operand in reduction.operands)
    if condition is not TRUE and (nested or op.conditions or op.body[0].has & Has.CHECKED):
        return stage(condition)
    return op, indices


def _check_tag(op: ComputeOp, has_reduction: bool) -> None:
    problem = None
    if op.tag == tags.COMM_REDUCE and not has_reduction:
        problem = "it reduces nothing"
    elif op.tag in (tags.ELEMWISE, tags.BROADCAST, tags.INJECTIVE) and has_reduction:
        problem = "it holds a reduction"
    elif op.tag in (tags.ELEMWISE, tags.BROADCAST):
        positions: dict[Expr, int] = {axis: position for position, axis in enumerate(op.axis)}
        needed = {axis for axis in op.axis if axis.extent is not fold.index(1)}
        for read in op.reads:
            moving = [index for index in read.indices if index.has & (Has.AXIS | Has.READ)]
            order = [positions.get(index, -1) for index in moving]
            in_order = -1 not in order and order == sorted(set(order))
            if not in_order or (op.tag == tags.ELEMWISE and moving and not needed <= set(moving)):
                problem = f"it reads {read} for the element at [{', '.join(axis.name for axis in op.axis)}]"
    if problem:
        fitting = "COMM_REDUCE" if has_reduction else "INJECTIVE"
        message = f"{op.name!r} is tagged {op.tag!r}, but {problem}; use te.tag.{fitting}, or no tag"
        raise ShapeError(located(message, op.location))
