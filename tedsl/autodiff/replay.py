"""Compute a scan's steps again, in any order, from the results that the scan has stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tedsl.autodiff.batching import Batch, dependents
from tedsl.autodiff.controls import CustomOp, Redirect
from tedsl.autodiff.terms import all_in_turn
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Axis, Checked, Expr, Range, Read, Reduce
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import rewrite_all
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_shape, placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.scan import scan_like
from tedsl.lang.scatter import scatter
from tedsl.lang.steps import axis_at, carried_dimensions, first_values, members, typical_size
from tedsl.lang.tensor import ComputeOp, Extent, Operation, ScanOp, ScatterOp, Tensor

_LARGEST_RESIDUAL = 4
"""Times the size of the states. The gates of an LSTM are twice that."""
_SHORTEST_SAVED_REDUCTION = 8


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _target(op: Operation) -> Tensor | None:
    rule = op.gradient_rule if isinstance(op, ComputeOp) else None
    return rule.target if isinstance(rule, Redirect) else None


class Step:
    """What a scan's step computes, with the stages that only its gradient passes through."""

    def __init__(self, op: ScanOp) -> None:
        self.op = op
        inside = {*members(op.cell), *dependents(op.update, op.state)}
        targets = {each: target for each in inside if (target := _target(each)) is not None}
        for each, target in targets.items():
            if isinstance(target.op, CustomOp):
                message = f"{target.op.name} has a custom gradient, and is called in a step of {op.name!r}"
                raise ShapeError(located(f"{message}; put it around the whole scan", each.location))

        def sources(each: Operation) -> list[Tensor]:
            own = each.state if isinstance(each, ScanOp) else (targets[each],) if each in targets else ()
            return [*own, *each.input_tensors] if each in inside else []

        order = topological_order((update.op for update in op.update), sources)
        self.operations = [each for each in order if each in inside]
        aligned = {each: target.op for each, target in targets.items()}
        dimensions = carried_dimensions(self.operations, op.update, op.dimension, aligned)
        if dimensions is None:
            raise ShapeError(
                located(f"each stage of a step of {op.name!r} must read the others at its own step")
            )
        self.dimensions = dimensions
        self.used = dict.fromkeys(
            tensor for each in self.operations if not isinstance(each, ScanOp) for tensor in sources(each)
        )
        """The tensors that the stages read, or send a gradient to."""
        states = set(op.state)
        self.sources = [each for each in self.used if each.op not in inside and each not in states]
        """Those of them that lie outside the scan."""

    def lag(self, reader: Operation, read: Read) -> Expr:
        """Return how many steps back a read of a state looks."""
        index, step = read.indices[self.op.dimension], axis_at(reader, self.dimensions[reader])
        return simplify(step - (index.index if isinstance(index, Checked) else index))

    def saved(self) -> dict[Tensor, Tensor]:
        """Map the states, the updates and the residuals to their values at all the steps.

        A residual is a reduction that is cheaper to keep than to repeat. To keep any, a copy of the scan
        has them as more states. The rewrite "share" then drops the original.
        """
        op, residuals = self.op, self._residuals()
        results = op.outputs
        if residuals:
            states = [placeholder(each.shape, each.dtype, each.name) for each in (*op.state, *residuals)]
            copies = Batch((), (), dict(zip(op.state, states, strict=False)), "")
            copies.repeat([*dict.fromkeys(each.op for each in op.init), *self.operations])
            begin = op.init[0].shape[op.dimension]
            blanks = [blank(replaced(each.shape, op.dimension, begin), each) for each in residuals]
            inits = [*map(copies.whole, op.init), *blanks]
            updates = [*map(copies.whole, (*op.update, *residuals))]
            results = scan_like(op, inits, updates, states)
        return dict(zip(op.state, results, strict=False)) | dict(
            zip((*op.update, *residuals), results, strict=True)
        )

    def _residuals(self) -> list[Tensor]:
        op = self.op
        cell, updates = members(op.cell), set(op.update)
        kept = [(k, carried_dimensions(cell, op.update, k) or {}) for k in (op.dimension, *op.batch)]
        most = _LARGEST_RESIDUAL * sum(typical_size(state.shape) for state in op.state)
        owned = {tensor.op for each in op.cell for tensor in first_values(each)}
        return [
            tensor
            for stage in op.cell
            if isinstance(stage, ComputeOp)
            and stage not in owned
            and typical_size([axis.extent for axis in stage.reduce_axis]) >= _SHORTEST_SAVED_REDUCTION
            and typical_size(stage.shape) <= most
            and all(found.get(stage) == k for k, found in kept)
            for tensor in stage.outputs
            if tensor not in updates
        ]


def blank(shape: Sequence[Extent], like: Tensor) -> Tensor:
    """Return the init of a state that no step reads."""
    zero = fold.const(0, like.dtype)
    return define(spatial_axes(shape), (zero,), f"{like.name}_init", location=like.op.location).output(0)


class Replay:
    """A copy of a step for ``count`` positions: ``s`` is step ``time(s)`` where ``exists(s)``, or else 0.

    ``twins`` maps each tensor of the step to its copy. Stages read the ``saved`` values in place of those
    copies, and pass their gradient on to them unless they are among ``cuts``. The states ``lag`` steps back
    are read from ``earlier``, at position ``s``.
    """

    def __init__(
        self,
        step: Step,
        saved: Mapping[Tensor, Tensor],
        count: Expr,
        time: Callable[[Expr], Expr],
        exists: Callable[[Expr], Expr],
        *,
        cuts: Sequence[Tensor] = (),
        earlier: tuple[Expr, Mapping[Tensor, Tensor]] | None = None,
    ) -> None:
        self.step, self.saved, self.count, self.time, self.exists = step, saved, count, time, exists
        self.earlier = earlier
        self.twins: dict[Tensor, Tensor] = {}
        self._read: dict[Tensor, Tensor] = {}
        for op in step.operations:
            for tensor, twin in zip(op.outputs, self._copied(op), strict=True):
                self.twins[tensor] = self._read[tensor] = twin
                if tensor in saved and tensor in step.used:
                    rule = None if tensor in set(cuts) else Redirect(twin, is_saved=True)
                    self._read[tensor] = self._view(saved[tensor], step.dimensions[op], rule)

    def _shape(self, shape: Sequence[Extent], dimension: int, name: str) -> tuple[Extent, ...]:
        return as_shape(replaced(shape, dimension, self.count), name)

    def _view(self, whole: Tensor, dimension: int, rule: Redirect | None) -> Tensor:
        axes = spatial_axes(self._shape(whole.shape, dimension, whole.name))
        at = Read(whole, replaced(axes, dimension, self.time(axes[dimension])))
        value = _only(self.exists(axes[dimension]), at)
        return define(axes, (value,), whole.name, location=whole.op.location, gradient_rule=rule).output(0)

    def _copied(self, op: Operation) -> Sequence[Tensor]:
        dimension = self.step.dimensions[op]
        shape = self._shape(op.shape, dimension, op.name)
        match op:
            case ComputeOp():
                axes = spatial_axes(shape, [axis.name for axis in op.axis])
                values = self._moved(op, dict(zip(op.axis, axes, strict=True)), axes[dimension])
                body = [_only(self.exists(axes[dimension]), value) for value in values]
                rule = op.gradient_rule
                if (target := _target(op)) is not None:
                    is_inside = target in self._read
                    rule = Redirect(
                        self._read[target] if is_inside else self._view(target, dimension, None),
                        rule.is_saved,
                    )
                return define(axes, body, op.name, location=op.location, gradient_rule=rule).outputs
            case ScatterOp():
                old = op.indices[dimension]
                new = Axis("t", Range(fold.index(0), self.count))
                where, value, *indices = self._moved(op, {}, new)
                loop = [new if axis is old else axis for axis in (*op.axis, *op.reduce_axis)]
                where = all_in_turn((self.exists(new), where))
                return [
                    scatter(
                        op.operator,
                        shape,
                        loop,
                        replaced(indices, dimension, new),
                        value,
                        where,
                        op.name,
                        op.location,
                    )
                ]
            case ScanOp():
                init, update, state = (
                    [self.twins[t] for t in each] for each in (op.init, op.update, op.state)
                )
                return scan_like(op, init, update, state)
        return [placeholder(shape, op.dtypes[0], op.name)]

    def _moved(self, op: Operation, point: dict[Any, Expr], position: Axis) -> tuple[Expr, ...]:
        step, dimension = self.step, self.step.op.dimension
        point[axis_at(op, step.dimensions[op])] = self.time(position)
        states = set(step.op.state)
        for read in op.reads:
            indices = rewrite_all(read.indices, done=point)
            if read.tensor in self._read:
                own = step.dimensions[read.tensor.op]
                point[read] = Read(self._read[read.tensor], replaced(indices, own, position))
            elif read.tensor not in states:
                continue
            elif self.earlier and read.tensor in self.earlier[1] and step.lag(op, read) is self.earlier[0]:
                point[read] = Read(self.earlier[1][read.tensor], replaced(indices, dimension, position))
            else:
                point[read] = Read(self.saved[read.tensor], indices)
        return rewrite_all(op.expressions, done=point)


def _only(condition: Expr, value: Expr) -> Expr:
    if isinstance(value, Reduce):
        return Reduce(
            value.reducer, value.values, value.axes, all_in_turn((condition, value.where)), value.index
        )
    return fold.select(condition, value, fold.const(0, value.dtype))
