"""Find the masks in the data that discard whole rows, and the stages that only the other rows need."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, byte_size, working_dtype
from tedsl.ir.expr import FALSE, ZERO, Axis, Call, Const, Expr, Has, Read, Reduce, Select
from tedsl.ir.facts import Facts
from tedsl.ir.paths import Path, paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, reads, rewrite, rewrite_all, substitute
from tedsl.lang.tensor import ComputeOp, Extent, Operation, PlaceholderOp, Tensor
from tedsl.rewrite.edit import Edit

_LEAST_ROWS = 64
_LEAST_GAIN = 256
"""Iterations that can be skipped, for each element that has to be gathered or put back."""
_MOST_HELD = 2**24
"""Bytes of the compact results, which are stored whole until they are put back."""
_MOST_MASKS = 8
_DEEPEST = 6
_TYPICAL_SIZE = 2048


def find_masked_rows(edit: Edit, least_work: int = 0) -> MaskedRows | None:
    """Return the stages of the mask that can save the most. They include a reduction, of ``least_work``."""
    stages = [op for op in edit.order if isinstance(op, ComputeOp) and op not in edit.fixed]
    costly = {op for op in stages if op.reduction is not None and _work(op) >= least_work}
    if not costly:
        return None
    regions = [MaskedRows(mask, edit) for mask in list(_masks(stages).values())[:_MOST_MASKS]]
    regions = [each for each in regions if not costly.isdisjoint((*each.inside, *each.edges))]
    return max(regions, key=lambda each: (each.pays(), each.work()), default=None)


def typical_size(extents: Iterable[Extent]) -> int:
    values = (fold.index(each) for each in extents)
    typical = (substitute(x, {v: fold.index(v.hint or _TYPICAL_SIZE) for v in x.free}) for x in values)
    return math.prod(each.value if isinstance(each, Const) else _TYPICAL_SIZE for each in typical)


def _axes(op: ComputeOp) -> tuple[Axis, ...]:
    return (*op.axis, *op.reduce_axis)


def _work(op: ComputeOp) -> int:
    return typical_size(axis.extent for axis in _axes(op))


def _of_inputs(test: Expr, depth: int = _DEEPEST) -> Expr:
    """Return a test with the formulas of the masks and the labels that it reads written in."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Read):
            return None
        op = node.tensor.op
        if not isinstance(op, ComputeOp) or not depth or op.reduction is not None or not _moves_or_tests(op):
            return None
        point = dict(zip(op.axis, node.operands, strict=True))
        return _of_inputs(substitute(op.body[node.tensor.value_index], point), depth - 1)

    return rewrite(test, rule, lambda node: node.has & Has.READ)


def _moves_or_tests(op: ComputeOp) -> bool:
    return all(each.dtype not in FLOATS or isinstance(each, Read) for each in op.body)


def _tests(roots: Sequence[Expr]) -> Iterator[Expr]:
    for node in post_order(roots):
        if isinstance(node, Select | Reduce):
            yield from fold.conjuncts(node.operands[0])


class RowMask:
    """A test of the inputs, for each position along an axis."""

    def __init__(self, row: Axis, test: Expr) -> None:
        self.row, self.test = row, test

    def at(self, index: Expr) -> Expr:
        return substitute(self.test, {self.row: index})

    def is_test(self, test: Expr, index: Expr, facts: Facts) -> bool:
        return bool(test.has & Has.READ) and simplify(_of_inputs(test), facts) is simplify(
            self.at(index), facts
        )

    def holds_on(self, path: Path, index: Expr, facts: Facts) -> bool:
        tests = [each for condition in path for each in fold.conjuncts(condition)]
        facts = facts.assuming(fold.conjunction(each for each in tests if not each.has & Has.READ))
        return any(self.is_test(each, index, facts) for each in tests)

    def decided(self, op: ComputeOp, axis: Axis, holds: bool) -> tuple[Expr, ...]:
        """Return a stage's formulas for the rows along ``axis`` that are kept, or for the others."""
        facts, known = Facts().over(_axes(op)), dict[Expr, Expr]()
        for test in (each for each in _tests(op.body) if axis in each.free):
            for own, value in (test, holds), (~test, not holds):
                if self.is_test(own, axis, facts):
                    known[test] = fold.const(value, BOOL)
        return rewrite_all(op.body, None, None, known)


def _masks(stages: Sequence[ComputeOp]) -> dict[tuple[Expr, Expr], RowMask]:
    rows: dict[Expr, Axis] = {}
    found = {}
    for op in sorted(stages, key=_work, reverse=True):
        for test in (each for each in _tests(op.body) if each.has & Has.READ):
            axes = [each for each in test.free if isinstance(each, Axis)]
            if len(axes) != 1 or axes[0].dom.min is not ZERO:
                continue
            row = rows.setdefault(axes[0].extent, Axis("row", axes[0].dom))
            for side in (test, ~test):
                own = simplify(substitute(_of_inputs(side), {axes[0]: row}), Facts().over((row,)))
                if _can_be_counted(own):
                    found[row.extent, own] = RowMask(row, own)
    return found


def _can_be_counted(test: Expr) -> bool:
    """Whether it needs only the inputs, and is exact, so that it gives the same wherever it is evaluated."""
    nodes = post_order((test,))
    rounds = any(each.dtype in FLOATS and each.operands and not isinstance(each, Read) for each in nodes)
    calls = any(isinstance(each, Call) and each.function != "not" for each in nodes)
    sources = [isinstance(each.tensor.op, PlaceholderOp) for each in reads((test,))]
    return bool(sources) and all(sources) and not (rounds or calls or test.has & Has.CHECKED)


class MaskedRows:
    """The stages that a mask lets shrink."""

    def __init__(self, mask: RowMask, edit: Edit) -> None:
        self.mask = mask
        self.inside: dict[Operation, int] = {}
        """The stages of which only the kept rows are read, with the dimension of those."""
        demands: dict[Operation, set[int]] = {tensor.op: set() for tensor in edit.outputs}
        for op in reversed(edit.order):
            if not isinstance(op, ComputeOp) or op in edit.fixed:
                demands |= {tensor.op: set() for tensor in op.input_tensors}
                continue
            if dimensions := demands.get(op):
                self.inside[op] = min(dimensions)
            for read, dimensions in self._demands(op):
                demands[read.tensor.op] = dimensions & demands.get(read.tensor.op, dimensions)
        self.edges: dict[Operation, Axis] = {}
        """The other stages that have work only in the kept rows, along this axis."""
        self.held: dict[Tensor, None] = {}
        """The compact tensors that are read by the position of a row, and so are stored whole."""
        for op in edit.order:
            if isinstance(op, ComputeOp) and op not in edit.fixed:
                self._find_edge(op)

    def _demands(self, op: ComputeOp) -> Iterator[tuple[Read, set[int]]]:
        facts, paths = Facts().over(_axes(op)), paths_to(op.body, lambda node: node.has & Has.READ)
        own = op.axis[self.inside[op]] if op in self.inside else None
        for read in op.reads:
            pairs = enumerate(zip(read.indices, read.tensor.shape, strict=True))
            rows = ((k, index) for k, (index, extent) in pairs if fold.index(extent) is self.mask.row.extent)
            yield (
                read,
                {
                    k
                    for k, index in rows
                    if index is own or all(self.mask.holds_on(path, index, facts) for path in paths[read])
                },
            )

    def _find_edge(self, op: ComputeOp) -> None:
        compact = [read for read in op.reads if read.tensor.op in self.inside]
        if op not in self.inside:
            indices = (read.indices[self.inside[read.tensor.op]] for read in compact)
            for axis in dict.fromkeys(each for each in indices if isinstance(each, Axis)):
                if (
                    axis.dom.min is ZERO
                    and axis.extent is self.mask.row.extent
                    and self._is_idle_outside(op, axis)
                ):
                    self.edges[op] = axis
                    self.held |= dict.fromkeys(op.outputs if axis.kind != "reduce" else ())
                    break
        axis_of_rows = self.axis(op)
        for read in compact:
            if read.indices[self.inside[read.tensor.op]] is not axis_of_rows:
                self.held[read.tensor] = None

    def _is_idle_outside(self, op: ComputeOp, axis: Axis) -> bool:
        first = self.mask.decided(op, axis, False)[0]
        if not isinstance(first, Reduce):
            return op.reduction is None
        adds_nothing = all(map(operator.is_, first.values, first.reducer.identities))
        return first.where is FALSE or (axis.kind == "reduce" and adds_nothing)

    def axis(self, op: ComputeOp) -> Axis | None:
        return op.axis[self.inside[op]] if op in self.inside else self.edges.get(op)

    def _stages(self) -> list[ComputeOp]:
        return [op for op in (*self.inside, *self.edges) if isinstance(op, ComputeOp)]

    def work(self) -> int:
        return sum(map(_work, self._stages()))

    def pays(self) -> bool:
        gathered = {
            read.tensor
            for op in self._stages()
            for read in op.reads
            if self.axis(op) in read.free and read.tensor.op not in self.inside
        }
        moved = sum(typical_size(each.shape) for each in (*gathered, *self.held))
        held = sum(typical_size(each.shape) * byte_size(working_dtype(each.dtype)) for each in self.held)
        rows = typical_size([self.mask.row.extent])
        return rows >= _LEAST_ROWS and self.work() >= _LEAST_GAIN * moved and held <= _MOST_HELD
