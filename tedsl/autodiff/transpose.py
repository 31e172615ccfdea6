"""The adjoint of an access: carry a term from the points of a loop to the elements that they read."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.inversion import invert
from tedsl.autodiff.factors import Factor, factors_of, multiply
from tedsl.autodiff.stages import Frame, is_total, needed_guards
from tedsl.autodiff.terms import Term, all_in_turn, pins
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import TRUE, Axis, Binary, Expr, Read
from tedsl.lang import reducers
from tedsl.lang.declare import as_shape
from tedsl.lang.scatter import scatter_add


class Transposer:
    """Carries terms out of one loop. Accesses with the same inverse share the work of rewriting."""

    def __init__(self, loop: Sequence[Axis], may_scatter: bool) -> None:
        self.loop, self.may_scatter = tuple(loop), may_scatter
        self._done: dict[tuple[int, ...], dict[Expr, Expr]] = {}

    def carry(self, term: Term, indices: Sequence[Expr], frame: Frame) -> Term:
        """Return the sum of ``term`` over the points where ``indices`` are the axes of ``frame``."""
        indexing = frozenset().union(*(index.free for index in indices))
        term, loop = _collapse(term, self.loop, indexing)
        inverse = invert(indices, frame.axes, loop)
        if self.may_scatter and any(not match.free.isdisjoint(inverse.summed) for match in inverse.matches):
            return _scatter(term, loop, indices, frame)
        key = tuple(id(each) for pair in inverse.solution.items() for each in pair)
        moved = term.substituted(inverse.solution, self._done.setdefault(key, dict(inverse.solution)))
        moved = Term(moved.value, (), moved.support).under(*inverse.bounds, *moved.guards, *inverse.matches)
        return _sum(moved, inverse.summed, frame) if inverse.summed and not moved.is_absent else moved


def _collapse(term: Term, loop: Sequence[Axis], kept: frozenset[Expr]) -> tuple[Term, Sequence[Axis]]:
    """Take out of the loop each axis that a guard fixes: a sum over ``j`` where ``j == t`` has one term."""
    for axis in loop:
        for position, guard in enumerate(() if axis in kept else term.guards):
            index = _fixed_at(guard, axis)
            before = term.guards[:position]
            if index is None or (not is_total(index) and any(axis in each.free for each in before)):
                continue
            if axis in pins((guard,)):
                # The index is in range, but the check of that must outlive the guard.
                value, inside = fold.select(index == index, term.value, fold.const(0, term.value.dtype)), TRUE
            else:
                value, inside = term.value, (index >= axis.dom.min) & (index < axis.dom.min + axis.extent)
            ahead = (inside, *before) if is_total(index) else (*before, inside)
            guards = (*ahead, *term.guards[position + 1 :])
            term = Term(value, guards, term.support).substituted({axis: index})
            loop = [each for each in loop if each is not axis]
            break
    return term, loop


def _fixed_at(guard: Expr, axis: Axis) -> Expr | None:
    if isinstance(guard, Binary) and guard.operator == "==" and guard.left.dtype == INDEX:
        for side, other in guard.operands, guard.operands[::-1]:
            if side is axis and axis not in other.free:
                return other
    return None


def _sum(term: Term, axes: Sequence[Axis], frame: Frame) -> Term:
    outer: list[Expr] = []
    inner: list[Expr] = []
    for guard in term.guards:
        stays_outside = guard.free.isdisjoint(axes) and (not inner or is_total(guard))
        (outer if stays_outside else inner).append(guard)

    def where(*values: Expr) -> Expr:
        around = () if is_total(*inner, *values) else needed_guards(outer, *inner, *values)
        return all_in_turn((*around, *inner))

    dtype, support = term.value.dtype, term.support
    if inner or not support.free.isdisjoint(axes):
        taken = all_in_turn((where(support), support))
        used = [axis for axis in axes if axis in taken.free]
        support = frame.reduce(reducers.max.typed((BOOL,)), taken, used, TRUE, "_taken") if used else taken
    if inner:
        total = frame.reduce(reducers.sum.typed((dtype,)), term.value, axes, where(term.value), "_sum")
        return Term(total, tuple(outer), support)
    factors = factors_of(term.value)
    steady = [factor for factor in factors if factor.value.free.isdisjoint(axes)]
    varying = multiply([factor for factor in factors if not factor.value.free.isdisjoint(axes)], dtype)
    used = [axis for axis in axes if axis in varying.free]
    repeats = fold.cast(fold.product(axis.extent for axis in axes if axis not in varying.free), dtype)
    scale = multiply([*steady, Factor(repeats)], dtype)
    # An empty sum is 0 even if its scale, such as that of a mean, is infinite.
    scale = fold.select(fold.conjunction(axis.extent > 0 for axis in axes), scale, fold.const(0, dtype))
    if used:
        scale = scale * frame.reduce(reducers.sum.typed((dtype,)), varying, used, where(varying), "_sum")
    return Term(scale, tuple(outer), support)


def _scatter(term: Term, loop: Sequence[Axis], indices: Sequence[Expr], frame: Frame) -> Term:
    shape = as_shape([axis.extent for axis in frame.axes], frame.name)
    where = all_in_turn(term.guards)
    total = scatter_add(shape, loop, indices, term.value, where, frame.name, frame.location)
    # Count the visits to each element, leaving out the axes that are merely copied.
    taken = term.presence()
    counted = [
        k
        for k, (index, axis) in enumerate(zip(indices, frame.axes, strict=True))
        if not (isinstance(index, Axis) and index.extent is axis.extent)
        or any(index in each.free for each in (taken, *indices[:k], *indices[k + 1 :]))
    ]
    places = [indices[k] for k in counted]
    used = [axis for axis in loop if any(axis in each.free for each in (taken, *places))]
    one = fold.const(1, "float32")
    visits = scatter_add(
        tuple(shape[k] for k in counted), used, places, one, taken, f"{frame.name}_visits", frame.location
    )
    return Term(Read(total, frame.axes), (), Read(visits, tuple(frame.axes[k] for k in counted)) > 0)
