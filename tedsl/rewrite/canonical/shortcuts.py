"""Simplify how a large tensor is read, before differentiating.

The gradient of a view is a masked copy, and that of a gather is a scatter. Both hide that an adjoint is
sparse, or the same along an axis. So read past the views that only undo or reorder each other, and
write positions such as ``arange(n)`` into the gathers that use them.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import DATA, axes_in, nominal_size, strided
from tedsl.autodiff.derivation import origin, sources
from tedsl.ir.expr import Checked, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import post_order, reads, rewrite, rewrite_all, substitute, substitute_all
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from tedsl.rewrite.rederive import Rederiver

_LONGEST_CHAIN = 16
_DEEPEST_POSITION = 6


def skip_views(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    order = topological_order((tensor.op for tensor in outputs), sources)
    if any(isinstance(op, ScanOp) for op in order):
        return outputs
    forward = topological_order(found.derivation.output.op for op in order if (found := origin(op)))
    bulky = (op for op in forward if _is_reduction(op) or not op.input_tensors)
    least = max((nominal_size(op.shape) for op in bulky), default=0) // 2
    views = {
        op
        for op in forward
        if _is_view(op) and nominal_size(op.shape) >= least and op.input_tensors[0].op.input_tensors
    }
    checks = post_order(
        (each for op in order for each in op.expressions), lambda node: node.has & Has.CHECKED
    )
    if not views and not any(isinstance(x, Checked) and _closed_form(x.index) is not None for x in checks):
        return outputs
    return _Skipper(order, views, set(forward)).run(outputs)


def _is_reduction(op: Operation) -> bool:
    return isinstance(op, ComputeOp) and op.reduction is not None


def _is_view(op: Operation) -> bool:
    if not isinstance(op, ComputeOp) or op.gradient_rule is not None or origin(op) or op.num_outputs > 1:
        return False
    return isinstance(op.body[0], Read) and not any(index.has & DATA for index in op.body[0].indices)


def _closed_form(index: Expr) -> Expr | None:
    """Return an index that is read from tensors of positions as a formula, if it is one."""
    for _ in range(_DEEPEST_POSITION if index.has & Has.READ else 0):
        formulas: dict[Expr, Expr] = {}
        for read in reads((index,)):
            op = read.tensor.op
            if not isinstance(op, ComputeOp) or op.reduction is not None or op.conditions:
                return None
            point = dict(zip(op.axis, read.indices, strict=True))
            formulas[read] = substitute(op.body[read.tensor.value_index], point)
        if not (index := rewrite(index, done=formulas)).has & DATA:
            return index
    return None


class _Skipper(Rederiver):
    def __init__(self, order: Sequence[Operation], views: set[Operation], forward: set[Operation]) -> None:
        super().__init__(order)
        self._views = views - {each.op for each in self.variables if isinstance(each, Tensor)}
        self._forward = forward
        self._skippable: set[Operation] = set()

    def copy(self, op: Operation) -> Operation:
        copy = super().copy(op)
        self._skippable.update([copy] if op in self._views else [])
        return copy

    def formulas(self, op: ComputeOp, body: Sequence[Expr]) -> Sequence[Expr]:
        facts = Facts().over((*op.axis, *op.reduce_axis))

        def rule(node: Expr) -> Expr | None:
            if isinstance(node, Checked) and (index := _closed_form(node.index)) is not None:
                index = simplify(index, facts)
                return index if facts.proves((index >= 0) & (index < node.extent)) else None
            return self._shortcut(node, facts) if op in self._forward else None

        if op.gradient_rule is not None:
            return body
        return rewrite_all(body, rule, lambda node: node.has & Has.READ)

    def _shortcut(self, node: Expr, facts: Facts) -> Expr | None:
        best = None
        for _ in range(_LONGEST_CHAIN):
            view = node.tensor.op if isinstance(node, Read) else None
            if view not in self._skippable or not isinstance(view, ComputeOp):
                break
            source = view.body[0]
            assert isinstance(source, Read)
            point = dict(zip(view.axis, node.operands, strict=True))
            if any(index.has & DATA and axis not in source.free for axis, index in point.items()):
                break
            node = Read(source.tensor, simplify_all(substitute_all(source.indices, point), facts))
            if _is_simple(node):
                best = node
        return best


def _is_simple(read: Read) -> bool:
    """Whether each index follows one axis or is gathered, so that its gradient is as easy to find."""
    return all(isinstance(index, Checked) or not axes_in(index) or strided(index) for index in read.indices)
