"""Compute a stage only where it is read, and run a reduction only where its condition on indices holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tedsl.analysis.access import DATA, axes_in, strided, whole_axis
from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Axis, Const, Expr, Has, Select
from tedsl.ir.facts import Facts, slack
from tedsl.ir.paths import ALWAYS, paths_to
from tedsl.ir.polynomial import to_expr
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.canonical.reindex import Change, axis_like, reindex
from tedsl.rewrite.edit import Edit


class _Slice(NamedTuple):
    start: Expr
    length: Expr
    step: int = 1

    @property
    def end(self) -> Expr:
        return simplify(self.start + (self.length - 1) * self.step + 1)


_Needs = list[_Slice | None]
"""What is read of each dimension. None is all of it."""


def shrink(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    edit = Edit(outputs)
    if not any(_takes_a_slice(op) for op in edit.order):
        return outputs
    needs: dict[Operation, _Needs] = {}
    whole = {tensor.op for tensor in outputs} | edit.fixed
    changes: dict[Operation, list[Change]] = {}
    for op in reversed(edit.order):
        if not isinstance(op, ComputeOp) or op in edit.fixed:
            whole.update(tensor.op for tensor in op.input_tensors)
            continue
        domain = {axis: _Slice(axis.dom.min, axis.extent) for axis in (*op.axis, *op.reduce_axis)}
        if op not in whole and op in needs:
            pairs = zip(op.axis, needs[op], strict=True)
            domain |= {axis: need for axis, need in pairs if need and _is_part_of(need, axis)}
        if op.reduction is not None:
            narrowed = _narrowed(domain, _index_conditions([op.reduction.where]))
            domain |= {axis: narrowed[axis] for axis in op.reduce_axis if _is_part_of(narrowed[axis], axis)}
        if cut := [_change(axis, part) for axis, part in domain.items() if part.length is not axis.extent]:
            changes[op] = cut
        _note_reads(op, domain, needs)
    return reindex(outputs, changes) if changes else outputs


def _takes_a_slice(op: Operation) -> bool:
    """Whether it reads part of a tensor, or has a region that an index bounds."""
    tests = post_order(op.expressions, lambda node: node.has & Has.AXIS)
    if any(not node.has & DATA and slack(node) is not None for node in tests):
        return True
    return any(
        not index.has & DATA and whole_axis(read, k) is None and fold.index(read.tensor.shape[k]) is not ONE
        for read in op.reads
        for k, index in enumerate(read.indices)
    )


def _change(axis: Axis, part: _Slice) -> Change:
    new = axis_like(axis, part.length)
    return Change({axis: part.start + new * part.step}, {new: (axis - part.start) // part.step})


def _is_part_of(part: _Slice, axis: Axis) -> bool:
    """Whether ``part`` is provably inside the axis, and neither all of it nor nothing."""
    if part.length is axis.extent or (isinstance(part.length, Const) and part.length.value <= 0):
        return False
    facts = Facts().assuming(part.length > 0)
    return Facts().proves(part.length >= 0) and facts.proves(
        (part.start >= axis.dom.min) & (part.end <= axis.dom.min + axis.extent)
    )


def _note_reads(op: ComputeOp, domain: Mapping[Axis, _Slice], needs: dict[Operation, _Needs]) -> None:
    is_lazy = op.reduction is not None or any(value.has & Has.SELECT for value in op.body)
    paths = paths_to(op.body, lambda node: node.has & Has.READ) if is_lazy else {}
    for read in op.reads:
        producer = read.tensor.op
        if isinstance(producer, ComputeOp):
            certain = frozenset.intersection(*paths.get(read) or [ALWAYS])
            ranges = _narrowed(domain, _index_conditions(sorted(certain, key=lambda each: each.serial)))
            own = [_image(index, ranges) for index in read.indices]
            needs[producer] = list(map(_union, needs[producer], own)) if producer in needs else own


def _index_conditions(conditions: Iterable[Expr]) -> list[Expr]:
    """Return the tests of indices among the parts of ``conditions``, which all hold."""
    found, pending = [], list(conditions)
    while pending:
        for part in fold.conjuncts(pending.pop()):
            if isinstance(part, Select) and part.otherwise is fold.const(False, part.dtype):
                pending += part.condition, part.then
            elif not part.has & DATA:
                found.append(part)
    return found


def _narrowed(domain: Mapping[Axis, _Slice], conditions: Iterable[Expr]) -> dict[Axis, _Slice]:
    ranges = dict(domain)
    for condition in conditions:
        margin = slack(condition)
        line = None if margin is None else strided(to_expr(margin))
        if line is None or abs(line.stride) != 1 or (own := ranges[line.axis]).step != 1:
            continue
        start, end = (-line.offset, own.end) if line.stride == 1 else (own.start, line.offset + 1)
        if Facts().proves((start >= own.start) & (end <= own.end)):
            ranges[line.axis] = _Slice(simplify(start), simplify(fold.maximum(end - start, 0)))
    return ranges


def _image(index: Expr, ranges: Mapping[Axis, _Slice]) -> _Slice | None:
    if not index.has & DATA and not axes_in(index):
        return _Slice(index, ONE)
    if (line := strided(index)) is None:
        return None
    own = ranges[line.axis]
    if line.stride == 1 and line.offset is ZERO:
        return own
    first = own.start if line.stride > 0 else own.end - 1
    return _Slice(simplify(line.offset + first * line.stride), own.length, own.step * abs(line.stride))


def _union(a: _Slice | None, b: _Slice | None) -> _Slice | None:
    if a is None or b is None:
        return None
    if a.start is b.start and a.length is b.length and a.step == b.step:
        return a
    start, end = simplify(fold.minimum(a.start, b.start)), simplify(fold.maximum(a.end, b.end))
    return _Slice(start, simplify(end - start))
