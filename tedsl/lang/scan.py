"""``scan``: a recurrence along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Axis, Checked, Expr, Range
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.lang.broadcast import elementwise
from tedsl.lang.declare import check_name
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    ScanOp,
    SizeCondition,
    Tensor,
    format_shape,
    same_extent,
    same_shape,
)


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    axis: int = 0,
) -> Any:
    """Return the tensor whose first steps along ``axis`` are ``init``, and whose later ones are ``update``.

    ``update`` has the shape of ``state_placeholder``, which stands for the result and may be read at
    earlier steps. Lists of each give several results. ``inputs`` is accepted and not needed.
    """
    several = isinstance(init, list | tuple)
    inits, updates, states = (_tensors(each, check_name(name)) for each in (init, update, state_placeholder))
    dimension = _check_shapes(inits, updates, states, axis, name)
    inits = tuple(map(_as_stage, inits))
    cell = _cell(inits, updates, states, name)
    begin, end = (fold.index(tensors[0].shape[dimension]) for tensors in (inits, states))
    _check_steps(cell, updates, states, dimension, begin, name)
    batch = tuple(
        other
        for other in range(min(state.ndim for state in states))
        if other != dimension and _is_batch(cell, updates, states, other)
    )
    time = Axis("t", Range(begin, simplify(fold.maximum(end - begin, 0))), "scan")
    others = (Axis(f"b{other}", Range(ZERO, fold.index(states[0].shape[other]))) for other in batch)
    fits = SizeCondition(
        simplify(begin <= end), f"the init of {name!r} has {begin} steps, but its state has {end}"
    )
    op = ScanOp(
        name=name,
        shape=states[0].shape,
        dtypes=tuple(state.dtype for state in states),
        tag=check_name(tag),
        location=user_location(),
        conditions=(fits,),
        init=inits,
        update=updates,
        state=states,
        cell=cell,
        dimension=dimension,
        batch=batch,
        axis=(time, *others),
    )
    return op.outputs if several and len(inits) > 1 else op.output(0)


def _tensors(given: Any, name: str) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise DTypeError(located(f"the init, update and state of {name!r} must be tensors, or lists of them"))
    return tensors


def _as_stage(init: Tensor) -> Tensor:
    """An init is computed straight into the scan's memory, so anything but a compute is copied there."""
    return (
        init if isinstance(init.op, ComputeOp) else elementwise(lambda x: x, init, name=f"{init.name}_init")
    )


def _check_shapes(
    inits: Sequence[Tensor], updates: Sequence[Tensor], states: Sequence[Tensor], axis: int, name: str
) -> int:
    if not len(inits) == len(set(updates)) == len(set(states)) == len(updates) == len(states):
        raise ShapeError(located(f"{name!r} needs one init and one update of its own for each state"))
    rank = min(state.ndim for state in states)
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ShapeError(located(f"{name!r} cannot scan along axis {axis!r} of a state with {rank} axes"))
    dimension = axis % rank
    for init, update, state in zip(inits, updates, states, strict=True):
        if not isinstance(state.op, PlaceholderOp):
            raise DTypeError(located(f"the state {state.name!r} of {name!r} must be a te.placeholder"))
        for given, first in (init, inits[0]), (update, states[0]):
            steps = first.shape[dimension] if first.ndim > dimension else 1
            wanted = (*state.shape[:dimension], steps, *state.shape[dimension + 1 :])
            if not same_shape(given.shape, wanted) or not same_shape(update.shape, state.shape):
                raise ShapeError(
                    located(
                        f"{given.name!r} has shape {format_shape(given.shape)}, but the state "
                        f"{state.name!r} of shape {format_shape(state.shape)} needs {format_shape(wanted)}"
                    )
                )
            if given.dtype != state.dtype:
                message = f"{given.name!r} is {given.dtype}, but the state {state.name!r} is {state.dtype}"
                raise DTypeError(located(f"{message}; convert with astype"))
    return dimension


def _cell(
    inits: Sequence[Tensor], updates: Sequence[Tensor], states: Sequence[Tensor], name: str
) -> tuple[ComputeOp, ...]:
    dependent: set[Operation] = {state.op for state in states}
    updating = {update.op for update in updates}
    cell = []
    for op in topological_order(tensor.op for tensor in (*inits, *updates)):
        if op in updating or any(tensor.op in dependent for tensor in op.input_tensors):
            if not isinstance(op, ComputeOp):
                raise ShapeError(
                    located(f"{op.name!r} is part of a step of {name!r}, so it must be a te.compute")
                )
            dependent.add(op)
            cell.append(op)
    for init in inits:
        if init.op in dependent:
            raise ShapeError(
                located(f"the init {init.name!r} of {name!r} cannot depend on the state or an update")
            )
    return tuple(cell)


def _carriers(
    cell: Sequence[ComputeOp], updates: Sequence[Tensor], dimension: int
) -> dict[Operation, Axis] | None:
    """Follow a dimension of the updates back through the cell, which must pass it along unchanged."""
    axes: dict[Operation, Axis] = {op: op.axis[dimension] for op in cell if any(u.op is op for u in updates)}
    members = set(cell)
    for op in reversed(cell):
        for read in op.reads:
            producer = read.tensor.op
            if producer in members:
                places = [k for k, index in enumerate(read.indices) if index is axes[op]]
                if (
                    len(places) != 1
                    or axes.setdefault(producer, producer.axis[places[0]]) is not producer.axis[places[0]]
                ):
                    return None
    return axes


def _check_steps(
    cell: Sequence[ComputeOp],
    updates: Sequence[Tensor],
    states: Sequence[Tensor],
    dimension: int,
    begin: Expr,
    name: str,
) -> None:
    times = _carriers(cell, updates, dimension)
    if times is None:
        raise ShapeError(located(f"each stage of a step of {name!r} must read the others at its own step"))
    own = set(states)
    for op in cell:
        time = times[op]
        facts = Facts().over((*op.axis, *op.reduce_axis)).assuming(time >= begin)
        for read in op.reads:
            if read.tensor in own:
                step = read.indices[dimension]
                if not facts.proves((step.index if isinstance(step, Checked) else step) < time):
                    message = f"{op.name!r} reads {read}, but may read the state only before step {time.name}"
                    raise ShapeError(located(message, op.location))


def _is_batch(
    cell: Sequence[ComputeOp], updates: Sequence[Tensor], states: Sequence[Tensor], dimension: int
) -> bool:
    axes = _carriers(cell, updates, dimension)
    own = set(states)
    return (
        axes is not None
        and all(same_extent(state.shape[dimension], states[0].shape[dimension]) for state in states)
        and all(read.indices[dimension] is axes[op] for op in cell for read in op.reads if read.tensor in own)
    )


def step_axes(op: ScanOp) -> dict[Operation, Axis]:
    """Return, for each operation of the cell, its axis that counts the steps."""
    axes = _carriers(op.cell, op.update, op.dimension)
    assert axes is not None
    return axes
