"""Split the axis that a reshape merged, so that no division is left between two stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.analysis.access import DATA, axes_in, nominal_size
from tedsl.ir.expr import ONE, Axis, Binary, Const, Expr, Has
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order
from tedsl.lang.tensor import Operation, Tensor
from tedsl.rewrite.canonical.classes import AxisClass, AxisClasses, Seam
from tedsl.rewrite.canonical.reindex import Change, axis_like, reindex

_MOST_ROUNDS = 4
"""Each splits an axis in two."""
_LEAST_INNERMOST = 32
"""An innermost axis is not split into parts that are too short for vectors."""


def split_reshaped_axes(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    for _ in range(_MOST_ROUNDS):
        classes = AxisClasses(outputs)
        gathered = {classes.of(seam.producer, seam.axis) for seam in classes.seams if seam.place.has & DATA}
        lengths: dict[AxisClass, tuple[Expr, Expr]] = {}
        for seam in classes.seams:
            for group, inner in _merged_axes(seam, classes):
                if not group or group in lengths or group in gathered:
                    continue
                if group.is_outer or nominal_size([inner]) >= _LEAST_INNERMOST:
                    outer = exact_quotient(group.members[0][1].extent, inner)
                    lengths |= {} if outer is None else {group: (outer, inner)}
        changes: dict[Operation, list[Change]] = {}
        for group, (outer, inner) in lengths.items():
            for op, axis in classes.changeable(group):
                high, low = axis_like(axis, outer, "0"), axis_like(axis, inner, "1")
                change = Change({axis: high * inner + low}, {high: axis // inner, low: axis % inner})
                changes.setdefault(op, []).append(change)
        if not changes or (changed := reindex(outputs, changes)) is outputs:
            break
        outputs = changed
    return outputs


def _merged_axes(seam: Seam, classes: AxisClasses) -> Iterator[tuple[AxisClass | None, Expr]]:
    """Yield each class that stands for several axes at this seam, with the extent of the innermost."""
    if seam.place.has & DATA:
        return
    for node in post_order((seam.place,)):
        match node:
            case Binary("//" | "%", Axis() as axis, divisor) if not divisor.has & Has.AXIS:
                yield classes.of(seam.reader, axis), divisor
    axes = axes_in(seam.place)
    facts = Facts().over(axes)
    slopes = (linear_in(seam.place, axis) for axis in axes if len(axes) > 1)
    for slope in sorted((line[0] for line in slopes if line), key=lambda each: nominal_size([each])):
        if not slope.has & Has.AXIS and not _divides(simplify(seam.place % slope, facts)):
            yield classes.of(seam.producer, seam.axis), slope


def _divides(index: Expr) -> bool:
    return any(isinstance(node, Binary) and node.operator in ("//", "%") for node in post_order((index,)))


def exact_quotient(value: Expr, divisor: Expr) -> Expr | None:
    """Return ``value / divisor`` if that is whole for all sizes, and neither it nor the divisor is 1."""
    if isinstance(divisor, Const) and divisor.value <= 1:
        return None
    quotient = simplify(value // divisor, Facts().assuming(divisor > 0))
    is_exact = simplify(quotient * divisor) is simplify(value) and Facts().proves(divisor >= 0)
    return quotient if is_exact and quotient is not ONE else None
