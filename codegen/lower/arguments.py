"""Match a kernel's argument list with its schedule, and describe the result to callers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tedsl.codegen.lower.bindings import whole_buffer
from tedsl.codegen.lower.dependences import overwrite_error
from tedsl.codegen.lower.signature import given_size
from tedsl.errors import DTypeError, ScheduleError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Count, Expr, Role, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer, Origin, Precondition
from tedsl.ir.walk import reads
from tedsl.lang.accesses import size_conditions
from tedsl.lang.graph import input_placeholders, topological_order
from tedsl.lang.tensor import (
    Extent,
    ExternOp,
    PlaceholderOp,
    SizeCondition,
    Tensor,
    same_shape,
)
from tedsl.schedules.frozen import FrozenSchedule


class Arguments(NamedTuple):
    parameters: tuple[Buffer | Var, ...]
    outputs: frozenset[Buffer]
    tensors: tuple[tuple[Tensor, Buffer], ...]
    """The schedule's tensors, with the buffers that the program uses for them."""
    overwrites: dict[Tensor, Tensor]
    shared_buffers: tuple[tuple[Buffer, Buffer], ...]


def bind_arguments(
    schedule: FrozenSchedule,
    args: Any,
    overwrites: Mapping[Tensor, Tensor],
) -> Arguments:
    if not isinstance(args, list | tuple) or not all(map(_is_argument, args)):
        raise DTypeError(located(f"a kernel's arguments must be a list of tensors and te.var, not {args!r}"))
    parameters: dict[Tensor | Var, Buffer | Var] = {}
    for each in args:
        if each in parameters:
            raise ScheduleError(located(f"{each.name!r} is listed twice among the kernel's arguments"))
        parameters[each] = whole_buffer(each, each.dtype) if isinstance(each, Tensor) else each
    buffers = {
        each: buffer
        for each, buffer in parameters.items()
        if isinstance(each, Tensor) and isinstance(buffer, Buffer)
    }
    outputs = {
        tensor: buffer for tensor, buffer in buffers.items() if not isinstance(tensor.op, PlaceholderOp)
    }
    for tensor in outputs:
        _check_output(schedule, tensor)
    _check_complete(schedule, parameters)
    for output, donor in overwrites.items():
        fits = output in outputs and donor in buffers and donor not in outputs
        if not fits or output.dtype != donor.dtype or not same_shape(output.shape, donor.shape):
            raise overwrite_error(output, donor)
    return Arguments(
        tuple(parameters.values()),
        frozenset(outputs.values()),
        tuple((schedule.current(t), buffers[overwrites.get(t, t)]) for t in buffers),
        {schedule.current(output): donor for output, donor in overwrites.items()},
        tuple((buffers[output], buffers[donor]) for output, donor in overwrites.items()),
    )


def _is_argument(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Var) and value.role is not Role.LOCAL)


def _check_output(schedule: FrozenSchedule, tensor: Tensor) -> None:
    if schedule.stage_of(tensor).scan:
        raise ScheduleError(
            located(
                f"{tensor.name!r} cannot be an output of the kernel, because it exists only within a step "
                "of a scan; use the scan's result"
            )
        )


def _check_complete(
    schedule: FrozenSchedule,
    parameters: Mapping[Tensor | Var, Buffer | Var],
) -> None:
    """Every input, and every variable, must come from the call."""
    used = {read.tensor for stage in schedule.stored for read in reads(stage.expressions)}
    used |= {
        each for stage in schedule.stored if isinstance(stage.op, ExternOp) for each in stage.op.operands
    }
    for tensor in input_placeholders(schedule.outputs):
        if tensor in used and tensor not in parameters:
            raise ScheduleError(located(f"the kernel reads {tensor.name!r}; add it to the list of arguments"))
    given: set[Any] = set()
    needed: list[Expr] = [condition.condition for condition in preconditions(schedule)]
    for parameter in parameters.values():
        given.update(map(given_size, parameter.shape) if isinstance(parameter, Buffer) else (parameter,))
        needed += parameter.shape if isinstance(parameter, Buffer) else ()
    for stage in schedule.stored:
        needed += [
            *stage.expressions,
            *(bound for axis in (*stage.op.axis, *stage.op.reduce_axis) for bound in axis.dom),
        ]
        needed += (fold.index(extent) for each in stage.op.outputs for extent in each.shape)
    for variable in frozenset().union(*(each.free for each in needed)):
        if variable.role is not Role.LOCAL and variable not in given and not isinstance(variable, Count):
            raise ShapeError(
                located(
                    f"{variable.name!r} is no extent of any argument; "
                    "add it to the list of arguments, and pass its value"
                )
            )


def preconditions(schedule: FrozenSchedule) -> tuple[Precondition, ...]:
    """Collect the conditions on sizes, from the graph as the user wrote it and as it was rewritten."""
    conditions = size_conditions(topological_order((*schedule.given, *schedule.outputs)))
    found: dict[tuple[Expr, str], Precondition] = {}
    extents: set[Extent] = set()
    for op, own in conditions.items():
        stage = schedule.stages.get(op)
        origin = stage.origin if stage else Origin(op.name, -1, op.location)
        # The product of two negative extents would pass for a size.
        signs = [
            SizeCondition(simplify(extent >= 0), f"the extent {extent} of {op.name!r} must not be negative")
            for extent in op.shape
            if isinstance(extent, Expr) and extent not in extents and not isinstance(extent, Count)
        ]
        extents.update(op.shape)
        for condition, message, read in (*own, *signs):
            if condition is not TRUE:
                error: Literal["bounds", "shape"] = "shape" if read is None else "bounds"
                found[condition, message] = Precondition(condition, message, origin, error)
    return tuple(found.values())
