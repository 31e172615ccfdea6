"""Rewrite forward formulas, and derive again the gradients of whatever that changes."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.autodiff.copying import Copier, dependencies
from tedsl.autodiff.derivation import Derivation, origin
from tedsl.ir.expr import Expr
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import Operation, ScanOp, SizeCondition, Tensor


class Rederiver(Copier):
    """A subclass overrides ``formulas``, and must not look through ``variables``, which have gradients."""

    def __init__(self, order: Sequence[Operation]) -> None:
        super().__init__({})
        derivations = (found.derivation for op in order if (found := origin(op)))
        self.variables = {each for derivation in derivations for each in derivation.variables}
        self._gradients: dict[Derivation, list[Tensor]] = {}

    def run(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.visit(outputs)
        if not self.has_changed(outputs):
            return outputs
        return _with_conditions(list(map(self.current, outputs)), outputs)

    def needs(self, op: Operation) -> Sequence[Tensor]:
        if (found := origin(op)) is None:
            return dependencies(op)
        forward = found.derivation.tensors
        if any(each.op not in self.copies for each in forward) or self._is_stale(found.derivation):
            return forward
        return dependencies(op)

    def _is_stale(self, derivation: Derivation) -> bool:
        return self.has_changed([derivation.output])

    def is_derived_again(self, op: Operation) -> bool:
        return (found := origin(op)) is not None and self._is_stale(found.derivation)

    def copy(self, op: Operation) -> Operation:
        if (found := origin(op)) is None or not self.is_derived_again(op):
            return super().copy(op)
        if found.derivation not in self._gradients:
            self._gradients[found.derivation] = found.derivation.again(self)
        return self._gradients[found.derivation][found.position].op


def _with_conditions(results: list[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give the results the conditions on sizes of the stages that are no longer read."""

    def conditions(tensors: Sequence[Tensor]) -> dict[Expr, SizeCondition]:
        order = topological_order(tensor.op for tensor in tensors)
        steps = {stage for op in order if isinstance(op, ScanOp) for stage in op.cell}
        return {each.condition: each for op in order if op not in steps for each in op.conditions}

    kept = conditions(results)
    lost = [each._replace(read=None) for key, each in conditions(outputs).items() if key not in kept]
    read = {each.op for op in topological_order(tensor.op for tensor in results) for each in op.input_tensors}
    last = next(tensor.op for tensor in results if tensor.op not in read)
    holder = last.revised(conditions=(*last.conditions, *lost)) if lost else last
    return [holder.output(tensor.value_index) if tensor.op is last else tensor for tensor in results]
