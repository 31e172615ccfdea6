"""Extend the stages that work on a slice of a large tensor to all of its rows.

That is for a tensor which cannot shrink to the slice: an output, such as the gradient of ``x`` in a
loss of ``x[:, :-1]``, or one that is also read elsewhere. Both then have the same rows, and can fuse.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import nominal_size, nonunit, strided
from tedsl.ir.expr import Expr
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.lang.tensor import Operation, Tensor
from tedsl.rewrite.canonical.classes import AxisClass, AxisClasses
from tedsl.rewrite.canonical.reindex import Change, axis_like, reindex

_MOST_GROWTH = 2
"""The added rows may be computed, and are then thrown away."""


def widen_slices(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    classes = AxisClasses(outputs)
    places: dict[AxisClass, list[tuple[Expr, Expr]]] = {}
    for seam in classes.seams:
        line = strided(seam.place)
        own = classes.of(seam.reader, line.axis) if line and line.stride == 1 else None
        theirs = classes.of(seam.producer, seam.axis)
        if line is None or own is None or theirs is None or own is theirs:
            continue
        is_slice = nominal_size([line.axis.extent]) < nominal_size([seam.axis.extent])
        narrow, wide = (own, seam.axis) if is_slice else (theirs, line.axis)
        has_rows = len(nonunit(seam.producer.axis)) > 1 and narrow.is_outer
        if has_rows and nominal_size(seam.producer.shape) >= narrow.largest_tensor:
            places.setdefault(narrow, []).append(
                (wide.extent, simplify(line.offset if is_slice else -line.offset))
            )
    changes: dict[Operation, list[Change]] = {}
    for narrow, ((extent, start), *others) in places.items():
        length = narrow.members[0][1].extent
        agree = all(a is extent and b is start for a, b in others)
        fits = Facts().assuming(length > 0).proves((start >= 0) & (start + length <= extent))
        grows = nominal_size([length]) < nominal_size([extent]) <= _MOST_GROWTH * nominal_size([length])
        reduces_rows = any(op.reduction is not None and axis.kind == "spatial" for op, axis in narrow.members)
        for op, axis in classes.changeable(narrow) if agree and fits and grows and reduces_rows else ():
            new = axis_like(axis, extent)
            inside = simplify((new >= start) & (new < start + length), Facts().over([new]))
            changes.setdefault(op, []).append(Change({axis: new - start}, {new: axis + start}, inside))
    return reindex(outputs, changes) if changes else outputs
