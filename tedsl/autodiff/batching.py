"""Repeat a computation along new leading axes: for the heads of a Jacobian, or the steps of a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeAlias

from tedsl.autodiff.controls import CustomOp, Redirect, custom_gradient
from tedsl.errors import ShapeError, located
from tedsl.ir.expr import Axis, Expr, Has, Read
from tedsl.ir.walk import rewrite_all
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_shape, placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.scan import scan_like
from tedsl.lang.scatter import scatter
from tedsl.lang.steps import parts
from tedsl.lang.tensor import ComputeOp, ExternOp, Operation, ScanOp, ScatterOp, Shape, SortOp, Tensor

Element: TypeAlias = Callable[..., Expr]
"""Gives an element from the indices on the leading axes, followed by the tensor's own."""


def batched(outputs: Sequence[Tensor], single: Tensor, many: Tensor) -> list[Tensor]:
    """Return ``outputs`` with ``many`` in place of ``single``, and its extra axes ahead of their own."""
    leading = many.shape[: many.ndim - single.ndim]
    refusal = (
        "this Jacobian has no gradient, because a backward function passes its adjoint to {}, which has a "
        "custom gradient; take the first gradient for one head at a time"
    )
    batch = Batch(leading, [f"h{position}" for position in range(len(leading))], {single: many}, refusal)
    batch.repeat(dependents(outputs, [single]))
    return [batch.whole(tensor) for tensor in outputs]


def _sources(op: Operation) -> Sequence[Tensor]:
    """A stage's value comes from its inputs, and its gradient may go to another tensor."""
    rule = op.gradient_rule if isinstance(op, ComputeOp) else None
    if isinstance(rule, Redirect) and rule.target is not None and not isinstance(rule.target.op, CustomOp):
        return (*op.input_tensors, rule.target)
    return (*op.state, *op.input_tensors) if isinstance(op, ScanOp) else op.input_tensors


def dependents(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Operation]:
    """List the operations between ``inputs`` and ``outputs``, producers first."""
    oldest = min((tensor.op.serial for tensor in inputs), default=None)
    if oldest is None:
        return []
    order = topological_order(
        (each.op for each in outputs), lambda op: _sources(op) if op.serial > oldest else ()
    )
    found = {tensor.op for tensor in inputs}
    size = 0
    while size < len(found):
        size = len(found)
        for op in order:
            if any(tensor.op in found for tensor in _sources(op)):
                found.add(op)
                found.update(parts(op))
    found.difference_update(tensor.op for tensor in inputs)
    return [op for op in order if op in found]


class Batch:
    """Copies of operations with the axes ``leading`` ahead of their own.

    ``elements`` stands in for what they read. ``refusal`` is the error for a custom gradient among them,
    whose backward function was written without those axes.
    """

    def __init__(
        self, leading: Shape, names: Sequence[str], elements: Mapping[Tensor, Element], refusal: str
    ) -> None:
        self.leading, self.names, self.refusal = leading, names, refusal
        self.elements = dict(elements)

    def whole(self, tensor: Tensor) -> Tensor:
        """Return ``tensor`` with the leading axes, broadcast if it is the same all along them."""
        if isinstance(found := self.elements.get(tensor), Tensor):
            return found
        axes = spatial_axes(tensor.shape)
        plain = define(axes, (Read(tensor, axes),), tensor.name)
        return self._compute(plain).output(0)

    def repeat(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            self.elements.update(zip(op.outputs, self._repeated(op), strict=True))

    def _repeated(self, op: Operation) -> Sequence[Tensor]:
        shape = as_shape((*self.leading, *op.shape), op.name)
        match op:
            case ComputeOp(gradient_rule=Redirect(Tensor(CustomOp() as custom))):
                sources = [self.whole(each) for each in custom.input_tensors]
                return [self._without_gradient(self._compute(op).output(0), custom, sources)]
            case ComputeOp():
                return self._compute(op).outputs
            case ScatterOp():
                ahead = spatial_axes(self.leading, self.names)
                where, value, *indices = self._moved(op.expressions, ahead, {})
                loop = (*ahead, *op.axis, *op.reduce_axis)
                whole = scatter(
                    op.operator, shape, loop, (*ahead, *indices), value, where, op.name, op.location
                )
                # As for a compute, `elements` answers for the leading indices, such as a carry's `t - 1`.
                return whole.op.revised(conditions=op.conditions).outputs
            case ExternOp():
                message = f"{op.name!r} calls outside code, which cannot be repeated along a new axis"
                raise ShapeError(located(f"{message}; call it once for all, or loop in Python", op.location))
            case SortOp():
                return op.revised(shape=shape, keys=self.whole(op.keys)).outputs
            case ScanOp():
                init, update, state = (list(map(self.whole, each)) for each in (op.init, op.update, op.state))
                return scan_like(op, init, update, state, len(self.leading))
        return [placeholder(shape, op.dtypes[0], op.name)]

    def _compute(self, op: ComputeOp) -> ComputeOp:
        """No read needs another proof: each was safe, and ``elements`` answers for the leading indices."""
        ahead = spatial_axes(self.leading, self.names)
        own = spatial_axes(op.shape, [axis.name for axis in op.axis])
        renamed: dict[Expr, Expr] = dict(zip(op.axis, own, strict=True))
        rule = op.gradient_rule
        if isinstance(rule, Redirect) and rule.target is not None:
            rule = (
                None
                if isinstance(rule.target.op, CustomOp)
                else Redirect(self.whole(rule.target), rule.is_saved)
            )
        return op.revised(
            shape=as_shape((*self.leading, *op.shape), op.name),
            axis=(*ahead, *own),
            body=self._moved(op.body, ahead, renamed),
            conditions=tuple(
                each._replace(read=renamed.get(each.read, each.read))  # type: ignore[arg-type]
                for each in op.conditions
            ),
            tag="" if self.leading else op.tag,
            gradient_rule=rule,
        )

    def _moved(
        self, roots: Sequence[Expr], ahead: Sequence[Axis], done: dict[Expr, Expr]
    ) -> tuple[Expr, ...]:
        def widen(node: Expr) -> Expr | None:
            if isinstance(node, Read) and node.tensor in self.elements:
                return self.elements[node.tensor](*ahead, *node.indices)
            return None

        return rewrite_all(roots, widen, lambda node: node.has & (Has.READ | Has.AXIS), done)

    def _without_gradient(self, result: Tensor, custom: CustomOp, sources: Sequence[Tensor]) -> Tensor:
        """The formula's own gradient must not stand in for the custom one."""

        def refuse(_: Tensor) -> NoReturn:
            raise ShapeError(located(self.refusal.format(custom.name), custom.location))

        return custom_gradient(lambda result, *_: (result, refuse))(result, *sources, *custom.scalars)
