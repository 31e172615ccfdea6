"""``scan``: a recurrence along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Axis, Checked, Const, Expr, Range, Read
from tedsl.ir.facts import Facts
from tedsl.ir.paths import paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute
from tedsl.lang.accesses import holds_on
from tedsl.lang.broadcast import elementwise
from tedsl.lang.declare import check_name
from tedsl.lang.graph import topological_order
from tedsl.lang.steps import axis_at, carried_dimensions, members, parts
from tedsl.lang.tensor import (
    ComputeOp,
    ExternOp,
    LoopOp,
    Operation,
    PlaceholderOp,
    ScanOp,
    ScatterOp,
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
    inits, updates, states = (_tensors(each, check_name(name)) for each in (init, update, state_placeholder))
    results = scan_states(inits, updates, states, name, axis, tag, saves_residuals=False)
    return results if len(results) > 1 else results[0]


def scan_states(
    inits: Sequence[Tensor],
    updates: Sequence[Tensor],
    states: Sequence[Tensor],
    name: str,
    axis: int,
    tag: str = "",
    *,
    saves_residuals: bool = True,
) -> tuple[Tensor, ...]:
    """Return the result for each of ``states``."""
    dimension = _check_shapes(inits, updates, states, axis, name)
    inits = tuple(map(_as_stage, inits))
    cell = _cell(inits, updates, states, dimension, name)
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
        update=tuple(updates),
        state=tuple(states),
        cell=cell,
        dimension=dimension,
        batch=batch,
        axis=(time, *others),
        saves_residuals=saves_residuals,
    )
    return op.outputs


def scan_like(
    op: ScanOp, inits: Sequence[Tensor], updates: Sequence[Tensor], states: Sequence[Tensor], leading: int = 0
) -> tuple[Tensor, ...]:
    """Return the results of a scan with the settings of ``op``, over tensors with ``leading`` more axes."""
    tag = "" if leading else op.tag
    return scan_states(
        inits, updates, states, op.name, op.dimension + leading, tag, saves_residuals=op.saves_residuals
    )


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
    inits: Sequence[Tensor], updates: Sequence[Tensor], states: Sequence[Tensor], dimension: int, name: str
) -> tuple[LoopOp, ...]:
    """Return what a step computes. A scan among these has a cell of its own, which is left out."""
    order = topological_order(tensor.op for tensor in (*inits, *updates))
    dependent: set[Operation] = {state.op for state in states}
    dependent |= {update.op for update in updates} | _looking_back(order, updates, dimension)
    size = 0
    while size < len(dependent):
        size = len(dependent)
        for op in order:
            if op in dependent or any(tensor.op in dependent for tensor in op.input_tensors):
                dependent.update((op, *parts(op)))
    for init in inits:
        if init.op in dependent:
            raise ShapeError(
                located(f"the init {init.name!r} of {name!r} cannot depend on the state or an update")
            )
    for update in updates:
        if not isinstance(update.op, ComputeOp):
            raise ShapeError(located(f"the update {update.name!r} of {name!r} must be a te.compute"))
    nested = {state.op for state in states}
    for op in order:
        if op in dependent and isinstance(op, ScanOp):
            nested.update(members(op.cell), (state.op for state in op.state))
    cell = tuple(op for op in order if op in dependent and op not in nested)
    for op in cell:
        if not isinstance(op, ComputeOp | ScatterOp | ScanOp):
            verb = "calls outside code on" if isinstance(op, ExternOp) else "sorts"
            message = f"{op.name!r} {verb} what a step of {name!r} carries; unroll that loop in Python"
            raise ShapeError(located(message, op.location))
    return cell  # type: ignore[return-value]


def _looking_back(order: Sequence[Operation], updates: Sequence[Tensor], dimension: int) -> set[Operation]:
    """Return the stages that the updates read step by step, and that read such as ``x[t - 1]``.

    They have no value at step 0, so they must be computed within the steps.
    """
    times = {each.op: each.op.axis[dimension] for each in updates if isinstance(each.op, ComputeOp)}
    found: set[Operation] = set()
    for op in reversed(order):
        if op not in times:
            continue
        for read in op.reads:
            producer = read.tensor.op
            for position, index in enumerate(read.indices):
                if index is times[op] and isinstance(producer, ComputeOp):
                    times.setdefault(producer, producer.axis[position])
        at_stake = (index for each in op.conditions if each.read is not None for index in each.read.indices)
        firsts = (substitute(index, {times[op]: ZERO}) for index in at_stake if times[op] in index.free)
        if any(isinstance(first, Const) and first.value < 0 for first in firsts):
            found.add(op)
    return found


def _check_steps(
    cell: Sequence[LoopOp],
    updates: Sequence[Tensor],
    states: Sequence[Tensor],
    dimension: int,
    begin: Expr,
    name: str,
) -> None:
    times = carried_dimensions(members(cell), updates, dimension)
    if times is None:
        raise ShapeError(located(f"each stage of a step of {name!r} must read the others at its own step"))
    for op, read, time in _state_reads(times, states):
        facts = Facts().over((*op.axis, *op.reduce_axis)).assuming(time >= begin)
        step = read.indices[dimension]
        earlier = (step.index if isinstance(step, Checked) else step) < time
        if not facts.proves(earlier) and not holds_on(earlier, facts, paths_to(op.expressions)[read]):
            message = (
                f"{op.name!r} reads {read}, but may read the state only before step {time.name}; "
                "for a table that depends on itself along several axes, use te.recurrence"
            )
            raise ShapeError(located(message, op.location))


def _state_reads(
    dimensions: Mapping[Operation, int], states: Sequence[Tensor]
) -> Iterator[tuple[Any, Read, Any]]:
    """Yield each read of a state, between its operation and that one's axis at ``dimensions``."""
    own = set(states)
    for op, dimension in dimensions.items():
        yield from ((op, read, axis_at(op, dimension)) for read in op.reads if read.tensor in own)


def _is_batch(
    cell: Sequence[LoopOp], updates: Sequence[Tensor], states: Sequence[Tensor], dimension: int
) -> bool:
    if not all(same_extent(state.shape[dimension], states[0].shape[dimension]) for state in states):
        return False
    found = carried_dimensions(members(cell), updates, dimension)
    return found is not None and all(
        read.indices[dimension] is axis for _, read, axis in _state_reads(found, states)
    )
