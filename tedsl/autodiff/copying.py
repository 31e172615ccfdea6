"""Copy the part of a graph that depends on replaced tensors, with all that its gradient rules name."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

from tedsl.autodiff.controls import CustomOp, Redirect
from tedsl.autodiff.trees import map_leaves
from tedsl.ir.expr import Expr, Has, Read
from tedsl.ir.walk import reads, rewrite_all, substitute_all
from tedsl.lang import tag
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.extern import stored_whole
from tedsl.lang.scan import scan_like
from tedsl.lang.tensor import ComputeOp, ExternOp, Operation, ScanOp, ScatterOp, SortOp, Tensor


def dependencies(op: Operation) -> Sequence[Tensor]:
    """Return what the value of ``op`` reads, and what its gradient goes to."""
    if isinstance(op, CustomOp):
        return (*op.input_tensors, *(read.tensor for read in reads(op.scalars)))
    if (
        isinstance(op, ComputeOp)
        and isinstance(op.gradient_rule, Redirect)
        and op.gradient_rule.target is not None
    ):
        return (*op.input_tensors, op.gradient_rule.target)
    return op.input_tensors


class Copier:
    """Unlike a rewrite's ``Edit``, this leaves a graph that can be differentiated, or used beside the old.

    ``copies`` maps each operation that has been visited to its copy, which is itself if nothing changed.
    """

    def __init__(self, copies: MutableMapping[Operation, Operation]) -> None:
        self.copies = copies

    def visit(self, tensors: Iterable[Tensor]) -> None:
        pending = [tensor.op for tensor in tensors][::-1]
        while pending:
            op = pending[-1]
            if op in self.copies:
                pending.pop()
            elif missing := [each.op for each in self.needs(op) if each.op not in self.copies]:
                pending += reversed(missing)
            else:
                self.copies[op] = self.copy(op)

    def needs(self, op: Operation) -> Sequence[Tensor]:
        """Return the tensors to copy before ``op``. It is asked again once they have been."""
        return dependencies(op)

    def formulas(self, op: ComputeOp, body: Sequence[Expr]) -> Sequence[Expr]:
        """Return the body for the copy of ``op``, given its own with the copies of its inputs."""
        return body

    def current(self, value: Any) -> Any:
        """Return the copy of a tensor or an expression. Anything else is returned as it is."""
        if isinstance(value, Tensor):
            return self.copies.get(value.op, value.op).output(value.value_index)
        return self._reconnected((value,))[0] if isinstance(value, Expr) else value

    def has_changed(self, tensors: Iterable[Tensor]) -> bool:
        return any(self.current(tensor) is not tensor for tensor in tensors)

    def _reconnected(self, roots: Sequence[Expr]) -> Sequence[Expr]:
        def rule(node: Expr) -> Expr | None:
            return Read(self.current(node.tensor), node.indices) if isinstance(node, Read) else None

        return rewrite_all(roots, rule, lambda node: node.has & Has.READ)

    def copy(self, op: Operation) -> Operation:
        changed = self.has_changed(dependencies(op))
        if isinstance(op, ComputeOp):
            return self._copy_stage(op, changed)
        if not changed:
            return op
        if isinstance(op, ScanOp):
            init, update = (list(map(self.current, each)) for each in (op.init, op.update))
            return scan_like(op, init, update, op.state)[0].op
        if isinstance(op, ScatterOp):
            where, value, *indices = self._reconnected(op.expressions)
            base = self._copy_stage(op.base.op, changed=True).output(0)  # type: ignore[arg-type]
            return op.revised(base=base, where=where, value=value, indices=tuple(indices))
        if isinstance(op, SortOp):
            return op.revised(keys=self.current(op.keys))
        if isinstance(op, ExternOp):
            # A copy of the extern's own stays one, but what replaces an input may need one.
            pairs = ((old, self.current(old)) for old in op.operands)
            new = (x if isinstance(old.op, ComputeOp) else stored_whole(x, op.name) for old, x in pairs)
            return op.revised(operands=tuple(new))
        assert isinstance(op, CustomOp)
        arguments, captured = (map_leaves(self.current, each) for each in (op.arguments, op.captured))
        return op.revised(arguments=arguments, captured=captured)

    def _copy_stage(self, op: ComputeOp, changed: bool) -> ComputeOp:
        written = self._reconnected(op.body) if changed else op.body
        body = self.formulas(op, written)
        is_rewritten = any(new is not old for new, old in zip(body, written, strict=True))
        if not changed and not is_rewritten:
            return op
        rule = op.gradient_rule
        if isinstance(rule, Redirect):
            rule = Redirect(self.current(rule.target), rule.is_saved)
        axes = spatial_axes(op.shape, [axis.name for axis in op.axis])
        body = substitute_all(body, dict(zip(op.axis, axes, strict=True)))
        copy = define(axes, body, op.name, location=op.location, gradient_rule=rule)
        claim = (tag.INJECTIVE if copy.reduction is None else tag.COMM_REDUCE) if is_rewritten else op.tag
        # The conditions of its own reads have been found again.
        inherited = tuple(each for each in op.conditions if each.read is None)
        return copy.revised(tag=claim, conditions=copy.conditions + inherited)
