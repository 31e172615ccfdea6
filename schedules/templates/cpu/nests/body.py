"""What a stage does in one iteration: its arithmetic and its accesses, by the axes that each depends on."""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from tedsl.analysis.access import nonunit
from tedsl.analysis.diagonals import diagonal_margin
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX, byte_size, working_dtype
from tedsl.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Has,
    Range,
    Read,
    Reduce,
    Select,
)
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, reads, substitute
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import arithmetic_cost, estimate
from tedsl.schedules.inlining import expanded
from tedsl.schedules.packing import operands_over
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cpu.nests.accesses import Access, access_of, bits, members
from tedsl.target import Target

_MOST_OPERANDS = 4
_LONGEST_PERIOD = 4


class Term(NamedTuple):
    work: dict[int, float]
    """Instructions, by the axes that they depend on."""
    loads: dict[Read, Access]


class Operand(NamedTuple):
    """The parts of the formula that lack some axis, and so can be computed once for several iterations."""

    values: Sequence[Expr]
    term: Term
    element: int
    is_computed: bool
    """Whether it reads the result of another stage."""


class Condition(NamedTuple):
    axes: int
    reads_memory: bool


class Body:
    """A stage, or the ``part`` of it that is computed at a time.

    Axes of extent 1 are left out, but the part may be one element long on any other.
    An axis that an index divides by a small number is seen as two: the quotient, along which that index
    is affine, and the remainder, or *phase*.
    """

    def __init__(
        self,
        stage: Stage,
        part: Part,
        target: Target,
        exact: Collection[Axis] | None = None,
        may_split: bool = False,
    ) -> None:
        op = stage.op
        self.stage, self.part, self.target = stage, part, target
        self.may_split = may_split
        """Whether the reduction may be split into partial results."""
        self.continues = any(axis.kind == "reduce" for axis in part.shared)
        """Whether it adds to what earlier chunks left in the result."""
        self.formula = expanded(stage)
        self._own = frozenset(nonunit((*op.axis, *op.reduce_axis)))
        self.reduction = reduction = self.formula[0] if isinstance(self.formula[0], Reduce) else None
        self._roots = reduction.operands if reduction is not None else self.formula
        self._facts = Facts().over((*op.axis, *op.reduce_axis))
        self._nodes = post_order(self._roots)
        self._decided = {node for node in self._nodes if diagonal_margin(node, self._facts) is not None}
        """Tests that only the tiles on a diagonal make."""

        self.axes: list[Axis] = []
        self.origins: list[Axis] = []
        """For each axis, the stage's own that it is, or is a half of."""
        self.sizes: list[int] = []
        self.phases = 0
        self._split: dict[Axis, Expr] = {}
        for axis in nonunit((*op.axis, *op.reduce_axis)):
            if axis not in set(part.shared):
                self._add(axis, max(part.size(axis), 1))
        self._places: dict[Expr, int] = {axis: place for place, axis in enumerate(self.axes)}
        self._facts = self._facts.over([axis for axis in self.axes if axis not in self._own])
        self.reduced = self._having(axis for axis in self.origins if axis.kind == "reduce")
        self.spatial = (1 << len(self.axes)) - 1 & ~self.reduced
        self.symbolic = self._having(
            axis for axis in self.origins if not isinstance(axis.extent, Const) and axis not in part.sizes
        )
        self.exact = self._having(part.sizes if exact is None else exact)
        """The axes past whose end no copy of a computed operand may reach."""

        floats = [byte_size(working_dtype(node.dtype)) for node in self._nodes if node.dtype in FLOATS]
        self.element = max(floats or [byte_size(working_dtype(dtype)) for dtype in op.dtypes])
        self.lanes = target.vector_bytes // max(self.element, 2)
        self.results = len(op.dtypes)
        stored = [max(part.size(axis), 1) if not part.shared else estimate(axis.extent) for axis in op.axis]
        self.store = self._access(
            op.axis, _padded(stored, stage), sum(byte_size(dtype) for dtype in op.dtypes)
        )
        self._masks = self._dependences()
        self.conditions = [
            Condition(self._masks[test], bool(test.has & Has.READ))
            for test in (_tests(reduction.where) if reduction is not None else ())
            if test not in self._decided
        ]
        self.combining = arithmetic_cost(reduction.reducer.results) if reduction is not None else 0
        self.is_sum = reduction is not None and reduction.reducer.operator == "+"
        self.reads = reads(self.formula)
        self._accesses = {read: self._read(read) for read in self.reads}
        self.operands = self._operands()
        self._terms: dict[tuple[int, ...], Term] = {}

    def term(self, packed: tuple[int, ...] = ()) -> Term:
        """Return what remains to be done in the stage itself once the operands ``packed`` are stored."""
        if packed not in self._terms:
            stored = {value for axes in packed for value in self.operands[axes].values}
            term = self._terms[packed] = self._term(self._roots, stored)
            if self.reduction is not None:
                value = self.reduction.values[0]
                is_fused = self.is_sum and isinstance(value, Binary) and value.operator == "*"
                everything = self.spatial | self.reduced
                slow = self.reduction.reducer.operator in ("min", "max") and value.dtype in FLOATS
                term.work[everything] = term.work.get(everything, 0) + self.combining + 2 * slow
                if is_fused and value not in stored and self._masks[value] == everything:
                    term.work[everything] -= 1
        return self._terms[packed]

    def signature(self) -> Hashable:
        """Return all that an estimate depends on, without the expressions."""
        tensors = {read.tensor: None for read in self.reads}
        numbers = {tensor: number for number, tensor in enumerate(tensors)}

        def described(term: Term) -> Hashable:
            return *term.work.items(), *((numbers[read.tensor], each) for read, each in term.loads.items())

        operands = [(a, len(x.values), described(x.term), *x[2:]) for a, x in self.operands.items()]
        axes = tuple(self.sizes), self.reduced, self.symbolic, self.exact, self.phases
        sums = self.results, self.combining, self.is_sum, self.may_split, self.continues, *self.conditions
        return self.target, self.element, axes, sums, self.store, described(self.term()), *operands

    def can_copy(self, read: Read) -> bool:
        return not read.has & Has.CHECKED and read.free & self._own <= set(self.origins)

    @property
    def live(self) -> float:
        """The share of the steps that run. A test of a phase holds in one of every so many."""
        tested = [each.axes for each in self.conditions if not each.axes & self.spatial & ~self.phases]
        return 1 / self.volume(functools.reduce(operator.or_, tested, 0) & self.phases)

    def volume(self, axes: int) -> int:
        return math.prod(self.sizes[axis] for axis in members(axes))

    def _add(self, axis: Axis, size: int) -> None:
        period = self._period(axis) if axis.kind == "spatial" and axis.dom.min is ZERO else 1
        if period == 1 or size <= period or (axis in self.part.sizes and size % period):
            self.axes.append(axis)
            self.origins.append(axis)
            self.sizes.append(size)
            return
        quotient = Axis(axis.name, Range(ZERO, simplify(fold.ceil_divide(axis.extent, period))))
        phase = Axis(axis.name, Range(ZERO, fold.index(period)))
        self._split[axis] = quotient * period + phase
        self.axes += quotient, phase
        self.origins += axis, axis
        self.sizes += -(-size // period), period
        self.phases |= 1 << len(self.axes) - 1

    def _period(self, axis: Axis) -> int:
        period = 1
        for node in self._nodes:
            if isinstance(node, Binary) and node.operator in ("//", "%") and axis in node.free:
                if not isinstance(node.right, Const) or node.has & Has.READ or node.right.value < 1:
                    return 1
                period = math.lcm(period, node.right.value)
        return period if period <= _LONGEST_PERIOD else 1

    def _having(self, origins: Iterable[Expr]) -> int:
        chosen = set(origins)
        return bits([place for place, origin in enumerate(self.origins) if origin in chosen])

    def _refined(self, value: Expr) -> Expr:
        if value.free.isdisjoint(self._split):
            return value
        return simplify(substitute(value, self._split), self._facts)

    def _dependences(self) -> dict[Expr, int]:
        masks: dict[Expr, int] = {}
        for node in self._nodes:
            if node.has & Has.READ:
                masks[node] = 0
                for operand in node.operands:
                    masks[node] |= masks[operand]
            else:
                masks[node] = bits([self._places[x] for x in self._refined(node).free if x in self._places])
        return masks

    def _access(self, indices: Sequence[Expr], shape: Sequence[int], element: int) -> Access:
        return access_of([self._refined(index) for index in indices], shape, element, self._places)

    def _read(self, read: Read) -> Access:
        shape = _padded([estimate(size) for size in read.tensor.shape], self.stage._schedule[read.tensor])
        return self._access(read.indices, shape, byte_size(read.dtype))

    def _operands(self) -> dict[int, Operand]:
        schedule, everything = self.stage._schedule, frozenset(self.origins)
        kinds = {node.free & self._own: None for node in self._nodes if node.has & Has.READ}
        found = {}
        for axes in (each for each in kinds if each and each < everything):
            if values := operands_over(self.formula, self._own, axes):
                sources = [schedule[read.tensor] for read in reads(values)]
                found[self._having(axes)] = Operand(
                    values,
                    self._term(values, ()),
                    max(byte_size(working_dtype(value.dtype)) for value in values),
                    any(source.leaf_iter_vars for source in sources),
                )
        return {axes: found[axes] for axes in sorted(found, key=self.volume, reverse=True)[:_MOST_OPERANDS]}

    def _term(self, roots: Sequence[Expr], stored: Collection[Expr]) -> Term:
        work: dict[int, float] = collections.defaultdict(float)
        loads = {}
        for node in post_order(roots, lambda node: node not in stored and node not in self._decided):
            if isinstance(node, Read):
                loads[node] = self._accesses[node]
            elif isinstance(node, Select) and node.condition in self._decided:
                continue
            elif cost := _instructions(node):
                work[self._masks[node]] += cost
        return Term(dict(work), loads)


def _padded(shape: list[int], stage: Stage) -> list[int]:
    """Lengthen the rows as ``storage_align`` does."""
    if stage._alignments:
        factor, offset = stage._alignments[max(stage._alignments)]
        last = max((position for position, size in enumerate(shape) if size > 1), default=-1)
        shape[last] += (offset - shape[last]) % factor * (last == max(stage._alignments) + 1)
    return shape


def _tests(condition: Expr) -> list[Expr]:
    """Take a conjunction apart, also in its lazy form, ``second if first else False``."""
    parts: list[Expr] = []
    for part in fold.conjuncts(condition):
        lazy = isinstance(part, Select) and part.otherwise is FALSE
        parts += [each for side in part.operands[:2] for each in _tests(side)] if lazy else [part]
    return [part for part in parts if part is not TRUE]


def _instructions(node: Expr) -> float:
    """Addresses are free. Indices that are compared take two registers for each one of floats."""
    match node:
        case Binary(symbol, left) if symbol in COMPARISONS:
            return 1 if left.dtype != INDEX else 2
        case Binary("/"):
            return 16
        case Binary("min" | "max") if node.dtype in FLOATS:
            return 3
        case Binary("+", left, right) if node.dtype in FLOATS:
            return 0 if any(isinstance(x, Binary) and x.operator == "*" for x in (left, right)) else 1
        case Binary():
            return node.dtype != INDEX
        case Call(function):
            return arithmetic_cost((Call(function, (ZERO,)),))
        case Cast(dtype, value):
            return working_dtype(dtype) != working_dtype(value.dtype)
    return isinstance(node, Select)
