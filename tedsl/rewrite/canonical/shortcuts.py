"""Read past the views of a large tensor that only undo or reorder each other, before differentiating.

The gradient of a view is a masked copy, which hides that an adjoint is sparse, or the same along an axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import DATA, axes_in, nominal_size, strided
from tedsl.autodiff.derivation import origin, sources
from tedsl.ir.expr import Checked, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify_all
from tedsl.ir.walk import rewrite_all, substitute_all
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from tedsl.rewrite.rederive import Rederiver

_LONGEST_CHAIN = 16


def skip_views(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    order = topological_order((tensor.op for tensor in outputs), sources)
    derivations = [found.derivation for op in order if (found := origin(op))]
    forward = topological_order(each.output.op for each in derivations)
    if any(isinstance(op, ScanOp) for op in order):
        return outputs
    bulky = (op for op in forward if _is_reduction(op) or not op.input_tensors)
    least = max((nominal_size(op.shape) for op in bulky), default=0) // 2
    views = {
        op
        for op in forward
        if _is_view(op) and nominal_size(op.shape) >= least and op.input_tensors[0].op.input_tensors
    }
    return _Skipper(order, views, set(forward)).run(outputs) if views else outputs


def _is_reduction(op: Operation) -> bool:
    return isinstance(op, ComputeOp) and op.reduction is not None


def _is_view(op: Operation) -> bool:
    if not isinstance(op, ComputeOp) or op.gradient_rule is not None or origin(op) or op.num_outputs > 1:
        return False
    return isinstance(op.body[0], Read) and not any(index.has & DATA for index in op.body[0].indices)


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
        if op not in self._forward or op.gradient_rule is not None:
            return body
        facts = Facts().over((*op.axis, *op.reduce_axis))

        def shortcut(node: Expr) -> Expr | None:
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

        return rewrite_all(body, shortcut, lambda node: node.has & Has.READ)


def _is_simple(read: Read) -> bool:
    """Whether each index follows one axis or is gathered, so that its gradient is as easy to find."""
    return all(isinstance(index, Checked) or not axes_in(index) or strided(index) for index in read.indices)
