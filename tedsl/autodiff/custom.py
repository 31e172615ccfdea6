"""Run the backward function of a custom gradient, and check what it returns."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tedsl.autodiff.controls import CustomOp, is_stopped
from tedsl.autodiff.copying import Copier
from tedsl.autodiff.terms import Term
from tedsl.autodiff.trees import leaves, map_leaves
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import TRUE, Binary, Call, Cast, Const, Expr, Read, Reduce, Select
from tedsl.ir.walk import post_order, substitute
from tedsl.lang import reducers
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor, format_shape, same_shape

if TYPE_CHECKING:
    from tedsl.autodiff.reverse import Flow, Sweep


@dataclass(frozen=True, eq=False)
class Backward:
    """What a backward function made of ``adjoints``: a gradient, or None, for each leaf of the arguments.

    A gradient that is derived again copies this graph, so the user's code runs only while it is traced.
    """

    adjoints: tuple[Tensor, ...]
    gradients: tuple[Tensor | None, ...]

    def replayed(self, adjoints: Sequence[Tensor], copies: Mapping[Operation, Operation]) -> Backward:
        replaced = {old.op: new.op for old, new in zip(self.adjoints, adjoints, strict=True)}
        copier = Copier(collections.ChainMap(replaced, copies))  # type: ignore[arg-type]
        copier.visit(leaves(self.gradients))
        return Backward(tuple(adjoints), tuple(map(copier.current, self.gradients)))


def custom_adjoints(sweep: Sweep, op: CustomOp, heads: Mapping[Tensor, Term]) -> Flow:
    given = set(op.scalars)
    nodes = post_order(op.formulas, lambda node: node not in given and not is_stopped(node))
    for captured in *op.captured, *nodes:
        if captured in sweep.active:
            message = (
                f"{op.name} has a custom gradient and uses {getattr(captured, 'name', captured)!r}, whose "
                "gradient would be lost; pass it as a positional argument, or through te.stop_gradient"
            )
            raise DTypeError(located(message, op.location))
    adjoints, presence = [], {}
    for output in op.outputs:
        frame, head = sweep.frame(output), heads.get(output)
        adjoints.append(frame.tensor(head.dense() if head else fold.const(0, output.dtype)))
        if head and head.presence() is not TRUE:
            presence[adjoints[-1]] = frame.tensor(head.presence())
    if traced := sweep.backwards.get(op.call):
        backward = traced.replayed(adjoints, sweep.copies)
    else:
        backward = sweep.backwards[op.call] = _trace_backward(op, adjoints)
    for argument, gradient in zip(leaves(op.arguments), backward.gradients, strict=True):
        if gradient is not None:
            axes = spatial_axes(gradient.shape)
            term = Term(fold.cast(Read(gradient, axes), argument.dtype))
            if (taken := _presence(gradient, presence)) is not None:
                term = term.under(Read(taken, axes))
            element = Read(argument, axes) if isinstance(argument, Tensor) else argument
            yield from sweep.through([(element, term)], axes)


def _trace_backward(op: CustomOp, adjoints: Sequence[Tensor]) -> Backward:
    remaining = iter(adjoints)
    returned = op.backward(map_leaves(lambda _: next(remaining), op.result))
    if len(op.arguments) == 1 and not (isinstance(returned, tuple | list) and len(returned) == 1):
        returned = (returned,)
    return Backward(tuple(adjoints), tuple(_gradients(op, op.arguments, returned)))


def _gradients(op: CustomOp, argument: Any, gradient: Any) -> Iterator[Tensor | None]:
    """Yield the gradient of each leaf of ``argument``."""
    if gradient is None or not leaves(argument):
        yield from (None for _ in leaves(argument))
        return
    if isinstance(argument, dict) and isinstance(gradient, dict) and argument.keys() == gradient.keys():
        argument, gradient = list(argument.values()), [gradient[key] for key in argument]
    if not isinstance(argument, tuple | list | dict):
        is_float = isinstance(argument, Tensor | Expr) and argument.dtype in FLOATS
        yield _checked(op, argument, gradient) if is_float else None
    elif (
        isinstance(argument, dict) or not isinstance(gradient, tuple | list) or len(gradient) != len(argument)
    ):
        message = (
            f"the custom gradient of {op.name} must return one gradient for each of {len(argument)} "
            "positional arguments, nested as they are, with None for those that have none"
        )
        raise ShapeError(located(message, op.location))
    else:
        for pair in zip(argument, gradient, strict=True):
            yield from _gradients(op, *pair)


def _checked(op: CustomOp, argument: Tensor | Expr, gradient: Any) -> Tensor:
    shape = argument.shape if isinstance(argument, Tensor) else ()
    if not isinstance(gradient, Tensor) or not same_shape(gradient.shape, shape):
        what = f"shape {format_shape(gradient.shape)}" if isinstance(gradient, Tensor) else repr(gradient)
        message = (
            f"the gradient of {op.name} is {what} for {getattr(argument, 'name', argument)!r}, "
            f"which needs a tensor of shape {format_shape(shape)}"
        )
        raise ShapeError(located(message, op.location))
    return gradient


def _presence(gradient: Tensor, known: dict[Tensor, Tensor]) -> Tensor | None:
    """Return where ``gradient`` is more than a multiple of absent adjoints, or None for everywhere."""
    if not known:
        return None
    first = min(tensor.op.serial for tensor in known)
    for op in topological_order((gradient.op,), lambda op: op.input_tensors if op.serial > first else ()):
        if not isinstance(op, ComputeOp) or op.num_outputs > 1 or op.output(0) in known:
            continue
        present: dict[Expr, Expr] = {}
        for node in post_order(op.body, lambda node: node.dtype in FLOATS):
            present[node] = _node_presence(node, [present.get(each, TRUE) for each in node.operands], known)
        if present.get(op.body[0], TRUE) is not TRUE:
            axes = spatial_axes(op.shape)
            value = substitute(present[op.body[0]], dict(zip(op.axis, axes, strict=True)))
            known[op.output(0)] = define(axes, (value,), f"{op.name}_taken", location=op.location).output(0)
    return known.get(gradient)


def _node_presence(node: Expr, operands: list[Expr], known: Mapping[Tensor, Tensor]) -> Expr:
    match node:
        case Read(tensor, indices) if tensor in known:
            return Read(known[tensor], indices)
        case Const(0):
            return ~TRUE
        case Binary("*"):
            return operands[0] & operands[1]
        case Binary("+" | "-"):
            return operands[0] | operands[1]
        case Binary("min" | "max" as operator, a, b):
            # Clipping to a range that holds 0 leaves an absent adjoint absent.
            sign = 1 if operator == "min" else -1
            keeps_zero = (isinstance(each, Const) and sign * each.value >= 0 for each in (a, b))
            return fold.disjunction(own for own, keeps in zip(operands, keeps_zero, strict=True) if not keeps)
        case Binary("/") | Cast() | Call("negate"):
            return operands[0]
        case Select(condition):
            return fold.select(condition, *operands[1:])
        case Reduce(reducer, _, axes, where) if reducer.operator == "+" and operands[1] is not TRUE:
            return reducers.max(operands[1], axis=axes, where=where)
    return TRUE
