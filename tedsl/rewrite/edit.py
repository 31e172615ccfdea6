"""Replace stages of a tensor graph, and rebuild whatever reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.ir.expr import Call, Checked, Expr, Has, Read
from tedsl.ir.walk import post_order, rewrite_all, substitute
from tedsl.lang import tag
from tedsl.lang.graph import topological_order
from tedsl.lang.steps import first_values
from tedsl.lang.tensor import ComputeOp, ExternOp, Operation, ScanOp, ScatterOp, SortOp, Tensor


class Edit:
    """Loop over ``stages``, calling ``rewrite`` or ``inline`` on the stage in hand, and then ``finish``."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.outputs = outputs
        self.order = topological_order(tensor.op for tensor in outputs)
        self.fixed: set[Operation] = set()
        """The parts of scans, scatters, sorts and externs, which keep their form."""
        for op in self.order:
            if isinstance(op, ScanOp):
                self.fixed.update(op.cell, (tensor.op for tensor in op.init))
            elif isinstance(op, ScatterOp):
                self.fixed.add(op.base.op)
            elif isinstance(op, SortOp):
                self.fixed.add(op.keys.op)
            elif isinstance(op, ExternOp):
                self.fixed.update(each.op for each in first_values(op))
        self._roots = {tensor.op for tensor in outputs}
        self._replaced: dict[Operation, Operation] = {}
        self._inlined: dict[Operation, Sequence[Expr]] = {}

    def calls(self, *functions: str) -> bool:
        """Whether the graph calls one of ``functions``."""
        values = (each for op in self.order for each in op.expressions)
        nodes = post_order(values, lambda node: node.has & Has.CALL)
        return any(isinstance(node, Call) and node.function in functions for node in nodes)

    def stages(self) -> Iterator[tuple[ComputeOp, ComputeOp]]:
        """Yield each stage, producers first: as it was, and as it is now that its inputs are replaced."""
        for old, op in self.operations():
            if isinstance(old, ComputeOp) and isinstance(op, ComputeOp):
                yield old, op

    def operations(self) -> Iterator[tuple[Operation, Operation]]:
        """Do as ``stages``, for operations of every kind."""
        for old in self.order:
            op = old
            if any(each.op in self._replaced or each.op in self._inlined for each in old.input_tensors):
                op = self._replaced[old] = self._reconnected(old)
            if old not in self.fixed:
                yield old, op

    def rewrite(self, old: ComputeOp, body: Sequence[Expr]) -> ComputeOp:
        """Give a stage another body, in the same axes. Its reads must be known to be safe."""
        op = self._replaced.get(old, old)
        assert isinstance(op, ComputeOp)
        if any(new is not value for new, value in zip(body, op.body, strict=True)):
            reduces = body[0].has & Has.REDUCE
            op = op.revised(body=tuple(body), tag=tag.COMM_REDUCE if reduces else tag.INJECTIVE)
            self._replaced[old] = op
        return op

    def inline(self, old: ComputeOp, body: Sequence[Expr]) -> None:
        """Write ``body`` wherever the stage is read."""
        self.rewrite(old, body)
        self._inlined[old] = body

    def redirect(self, old: SortOp, value: Expr) -> None:
        """Write ``value``, which is in a sort's ``result_axes``, wherever that is read."""
        self._inlined[old] = (value,)

    def current(self, roots: Sequence[Expr]) -> tuple[Expr, ...]:
        """Return expressions of the old graph as they now are."""
        return rewrite_all(roots, self._read, lambda node: node.has & Has.READ)

    def finish(self, carry_conditions: bool = False) -> Sequence[Tensor]:
        """Return the new outputs, or the old ones if a check of an index or a size would be lost.

        With ``carry_conditions``, an output takes over the conditions on sizes of the stages that are gone.
        """
        if self._roots.isdisjoint(self._replaced):
            return self.outputs
        results = [self._tensor(tensor) for tensor in self.outputs]
        order = topological_order(tensor.op for tensor in results)
        kept = _checks(order)
        lost = tuple(each for op in self.order for each in op.conditions if each.condition not in kept)
        if lost and carry_conditions and isinstance(last := order[-1], ComputeOp):
            heir = last.revised(conditions=last.conditions + lost)
            results = [heir.output(each.value_index) if each.op is last else each for each in results]
            kept |= {each.condition for each in lost}
        return results if _checks(self.order) <= kept else self.outputs

    def _tensor(self, tensor: Tensor) -> Tensor:
        return self._replaced.get(tensor.op, tensor.op).output(tensor.value_index)

    def _read(self, node: Expr) -> Expr | None:
        if not isinstance(node, Read):
            return None
        op = node.tensor.op
        if op in self._inlined:
            value, point = (
                self._inlined[op][node.tensor.value_index],
                dict(zip(op.result_axes if isinstance(op, SortOp) else op.axis, node.indices, strict=True)),
            )
            if all(axis in value.free or not index.has & Has.CHECKED for axis, index in point.items()):
                return substitute(value, point)
        return Read(self._tensor(node.tensor), node.indices)

    def _reconnected(self, op: Operation) -> Operation:
        if isinstance(op, ScanOp):
            return op.revised(
                init=tuple(map(self._tensor, op.init)),
                update=tuple(map(self._tensor, op.update)),
                cell=tuple(self._replaced.get(stage, stage) for stage in op.cell),
            )
        if isinstance(op, SortOp):
            return op.revised(keys=self._tensor(op.keys))
        if isinstance(op, ExternOp):
            return op.revised(operands=tuple(map(self._tensor, op.operands)))
        values = self.current(op.expressions)
        if isinstance(op, ScatterOp):
            return op.revised(where=values[0], value=values[1], indices=values[2:])
        moved = op.tag in (tag.ELEMWISE, tag.BROADCAST) and any(
            each.op in self._inlined for each in op.input_tensors
        )
        return op.revised(body=values, tag=tag.INJECTIVE if moved else op.tag)


def _checks(order: Sequence[Operation]) -> set[object]:
    nodes = post_order((each for op in order for each in op.expressions), lambda node: node.has & Has.CHECKED)
    sites = {node.site for node in nodes if isinstance(node, Checked)}
    return sites | {each.condition for op in order for each in op.conditions}
