"""Merge two axes that only ever count rows together, such as the batch and the time of an output layer.

A chunk of rows is then one range, however short the sequences are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tedsl.analysis.access import nominal_size, nonunit, strided
from tedsl.ir.expr import Axis, Binary
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import ComputeOp, Operation, Tensor
from tedsl.rewrite.canonical.classes import AxisClass, AxisClasses, iterations
from tedsl.rewrite.canonical.reindex import Change, axis_like, reindex

_MOST_ROUNDS = 4


def merge_rows(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    for _ in range(_MOST_ROUNDS):
        classes = AxisClasses(outputs)
        changes: dict[Operation, list[Change]] = {}
        taken: set[AxisClass] = set()
        for op, a, b in (*_rows_of_products(classes), *_rows_of_flat_outputs(classes)):
            outer, inner = classes.of(op, a), classes.of(op, b)
            if outer and inner and outer is not inner and taken.isdisjoint((outer, inner)):
                taken.update((outer, inner))
                for each, change in _merged(outer, inner, nominal_size(op.shape), classes).items():
                    changes.setdefault(each, []).append(change)
        if not changes or (changed := reindex(outputs, changes)) is outputs:
            break
        outputs = changed
    return outputs


def _rows_of_products(classes: AxisClasses) -> Iterator[tuple[ComputeOp, Axis, Axis]]:
    """Yield neighbouring axes that a reduction larger than its operands takes from one of those alone."""
    for op in classes.stages:
        rows = nonunit(op.axis)[:-1] if op.reduction is not None else []
        for a, b in itertools.pairwise(rows):
            having = [read for read in op.reads if a in read.free or b in read.free]
            lines = ([line.axis for line in map(strided, read.indices) if line] for read in having)
            together = all({a, b} <= set(axes) for axes in lines)
            grows = all(nominal_size(read.tensor.shape) < nominal_size(op.shape) for read in op.reads)
            if together and grows and len(having) < len(op.reads):
                yield op, a, b


def _rows_of_flat_outputs(classes: AxisClasses) -> Iterator[tuple[ComputeOp, Axis, Axis]]:
    """Yield axes that an output reads as one. Splitting would have dealt with any other reader."""
    for seam in classes.seams:
        if seam.reader in classes.outputs and seam.dimension + 2 < len(seam.producer.axis):
            inner = seam.producer.axis[seam.dimension + 1]
            match seam.place, seam.read.indices[seam.dimension + 1]:
                case Binary("//", Axis() as a, m), Binary("%", b, n) if a is b and m is n is inner.extent:
                    yield seam.producer, seam.axis, inner


def _merged(outer: AxisClass, inner: AxisClass, size: int, classes: AxisClasses) -> dict[Operation, Change]:
    """Return nothing if a stage that touches about ``size`` elements has to keep the two apart."""
    found: dict[ComputeOp, tuple[list[Axis], list[Axis]]] = {}
    for side, group in enumerate((outer, inner)):
        for op, axis in group.members:
            found.setdefault(op, ([], []))[side].append(axis)
    changes: dict[Operation, Change] = {}
    for op, (highs, lows) in found.items():
        kinds = {axis.kind for axis in (*highs, *lows)}
        if len(highs) == len(lows) == len(kinds) == 1:
            (high,), (low,) = highs, lows
            if op not in classes.outputs or high.kind == "reduce":
                row = axis_like(high, simplify(high.extent * low.extent))
                old = {high: row // low.extent, low: row % low.extent}
                changes[op] = Change(old, {row: high * low.extent + low})
                continue
        if iterations(op) >= size:
            return {}
    return changes
