"""Give the terms of a tensor's adjoint stages of their own, each over no more axes than it needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tedsl.autodiff.factors import Factor, factors_of, multiply
from tedsl.autodiff.terms import Term, add_terms, all_in_turn, grouped, pins
from tedsl.errors import Location
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Const, Expr, Has, Read, Reduce, Reducer
from tedsl.ir.walk import post_order, reads, substitute, substitute_all
from tedsl.lang.accesses import plainly_inside
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import Tensor

_MOST_TERMS = 3
_MOST_REPEATS = 4
_MOST_CARRIED_GUARDS = 4
_LARGEST_CARRIED_CONDITION = 32


def is_total(*values: Expr) -> bool:
    """Whether ``values`` can be evaluated at every point of their axes, under no guard."""
    return not any(value.has & Has.CHECKED for value in values) and all(
        plainly_inside(read, dimension, read.free)
        for read in reads(values)
        for dimension in range(len(read.indices))
    )


@dataclass(frozen=True, eq=False)
class Frame:
    """The axes in which the adjoint of one tensor is written, and the name for its stages."""

    axes: tuple[Axis, ...]
    name: str
    location: Location | None

    def tensor(self, value: Expr) -> Tensor:
        """Return ``value`` as a tensor over all the axes."""
        return self._define(value, self.axes, self.name)

    def _define(self, value: Expr, axes: Sequence[Axis], name: str) -> Tensor:
        fresh = spatial_axes([axis.extent for axis in axes], [axis.name for axis in axes])
        value = substitute(value, dict(zip(axes, fresh, strict=True)))
        return define(fresh, (value,), name, location=self.location).output(0)

    def stage(self, value: Expr, suffix: str = "") -> Expr:
        """Return a read of a new stage that holds ``value``."""
        used = tuple(axis for axis in self.axes if axis in value.free)
        return Read(self._define(value, used, self.name + suffix), used)

    def reduce(self, reducer: Reducer, value: Expr, axes: Sequence[Axis], where: Expr, suffix: str) -> Expr:
        fresh = {axis: Axis(axis.name, axis.dom, "reduce") for axis in axes}
        value, where = substitute_all((value, where), fresh)
        return self.stage(Reduce(reducer, (value,), tuple(fresh.values()), where, 0), suffix)

    def settle(self, terms: Sequence[Term]) -> list[Term]:
        """Return a few small terms with the same sum, which read new stages.

        Terms that are sparse, or constant along an axis, stay apart: summing them takes no pass.
        """
        units: dict[Expr, Expr] = {axis: ZERO for axis in self.axes if axis.extent is ONE}
        pinned = (_pinned(term.substituted(units)) for term in terms)
        groups = grouped(pinned, lambda term: (tuple(map(id, term.guards)), self._moving(term.value)))
        if len(groups) > _MOST_TERMS:
            groups = [[term for group in groups for term in group]]
        return [self._store(self._add(group)) for group in groups]

    def merge(self, terms: Sequence[Term]) -> Term:
        """Return settled terms as one."""
        return terms[0] if len(terms) == 1 else self._store(add_terms(terms))

    def _moving(self, value: Expr) -> frozenset[Expr]:
        return value.free.intersection(self.axes)

    def _split(self, value: Expr) -> tuple[list[Factor], list[Factor]]:
        """Return the factors of ``value`` that together leave out some axis of it, and the others."""
        every = self._moving(value)
        covered: frozenset[Expr] = frozenset()
        thin, full = [], []
        for factor in sorted(factors_of(value), key=lambda factor: len(self._moving(factor.value))):
            if (wider := covered | self._moving(factor.value)) < every:
                covered = wider
                thin.append(factor)
            else:
                full.append(factor)
        return thin, full

    def _add(self, terms: Sequence[Term]) -> Term:
        """Add terms, turning ``a[i] * e[i, j] + b[i] * e[i, j]`` into ``(a[i] + b[i]) * e[i, j]``."""
        first, dtype = terms[0], terms[0].value.dtype
        if len(terms) > 1 and len(grouped(terms, lambda term: tuple(map(id, term.guards)))) == 1:
            thins, fulls = zip(*(self._split(term.value) for term in terms), strict=True)
            shared = {multiply(full, dtype) for full in fulls}
            if len(shared) == 1 and all(term.support is TRUE for term in terms):
                scale = add_terms([Term(multiply(thin, dtype)) for thin in thins]).value
                return first.with_value(multiply([Factor(scale), *fulls[0]], dtype))
        return add_terms(terms)

    def _store(self, term: Term) -> Term:
        value, dtype = term.value, term.value.dtype
        thin, full = self._split(value)
        if thin and full:
            scale = self.held(multiply(thin, dtype), term.guards, "_scale")
            # A longer product takes its scale in, or over many stages one part could overflow.
            if len(full) == 1 and not full[0].divides:
                value = self.held(full[0].value, term.guards) * scale
            else:
                value = self.held(multiply([Factor(scale), *full], dtype), term.guards)
        else:
            value = self.held(value, term.guards)
        guards = term.guards
        if len(guards) > _MOST_CARRIED_GUARDS or any(map(_is_large, guards)):
            guards = (self.stage(all_in_turn(guards), "_taken"),)
        support = self.stage(term.presence(), "_taken") if _is_large(term.support) else term.support
        return Term(value, guards, support)

    def held(self, value: Expr, guards: Sequence[Expr], suffix: str = "") -> Expr:
        """Return a constant or a plain read that equals ``value`` wherever ``guards`` hold."""
        total = is_total(value)
        if isinstance(value, Const) or (total and isinstance(value, Read)):
            return value
        if not value.has & (Has.READ | Has.AXIS):
            return value
        return self.stage(value if total else Term(value, needed_guards(guards, value)).dense(), suffix)


def needed_guards(guards: Sequence[Expr], *values: Expr) -> tuple[Expr, ...]:
    """Leave out the guards that only fix an axis which nothing else uses."""
    idle = {
        pin
        for axis, pin in pins(guards).items()
        if not any(axis in each.free for each in (*guards, *values) if each is not pin)
    }
    return tuple(guard for guard in guards if guard not in idle)


def _pinned(term: Term) -> Term:
    """Under ``j == labels[i]``, write ``labels[i]`` for ``j``: the value is then needed once a row."""
    for axis, pin in pins(term.guards).items():
        position = next((k for k, guard in enumerate(term.guards) if guard is pin), None)
        if position is not None:
            later = Term(term.value, term.guards[position + 1 :], term.support)
            later = later.substituted({axis: pin.operands[1]})
            term = Term(later.value, term.guards[: position + 1], later.support).under(*later.guards)
    return term


def _is_large(condition: Expr) -> bool:
    return len(post_order((condition,))) > _LARGEST_CARRIED_CONDITION


def share_long_chains(
    leaves: Mapping[Expr, Term], loop: Sequence[Axis], location: Location | None
) -> Mapping[Expr, Term]:
    """Put the adjoints in one stage, if each repeating what they share would cost far more than that."""
    if len(leaves) <= _MOST_REPEATS:
        return leaves
    values = [part for term in leaves.values() for part in (term.dense(), term.presence())]
    depths: dict[Expr, int] = {}
    for node in post_order(values):
        depths[node] = 1 + max((depths[operand] for operand in node.operands), default=0)
    if sum(depths[value] for value in values) <= _MOST_REPEATS * len(depths):
        return leaves
    stored = [value for value in dict.fromkeys(values) if value is not TRUE]
    axes = spatial_axes([axis.extent for axis in loop])
    point = {old: new + old.dom.min for old, new in zip(loop, axes, strict=True)}
    op = define(axes, substitute_all(stored, point), "d_elements", location=location)
    indices = tuple(axis - axis.dom.min for axis in loop)
    held = {value: Read(tensor, indices) for value, tensor in zip(stored, op.outputs, strict=True)}
    return {
        leaf: Term(held[term.dense()]).under(held.get(term.presence(), TRUE)) for leaf, term in leaves.items()
    }
