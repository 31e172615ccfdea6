"""Terms: the parts of an adjoint, each with the conditions under which it exists.

Where a branch is not taken its adjoint is absent rather than zero, since zero times the branch's
own infinities would be NaN. So the conditions travel beside the value, across stages too, and
become a choice only where terms are added.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tedsl.ir import fold
from tedsl.ir.expr import FALSE, TRUE, Axis, Binary, Checked, Expr, Has, Var
from tedsl.ir.walk import rewrite_all

MOST_GUARDS = 8


@dataclass(frozen=True, eq=False)
class Term:
    """``value`` where all ``guards`` hold. A guard may be evaluated only where those before it hold.

    Where ``support`` is false the value is already 0, but must not be multiplied by data.
    """

    value: Expr
    guards: tuple[Expr, ...] = ()
    support: Expr = TRUE

    @property
    def free(self) -> frozenset[Var]:
        return self.value.free.union(self.support.free, *(guard.free for guard in self.guards))

    @property
    def is_absent(self) -> bool:
        return any(guard is FALSE for guard in self.guards)

    def with_value(self, value: Expr) -> Term:
        return Term(value, self.guards, self.support)

    def under(self, *conditions: Expr) -> Term:
        """Add guards, after those that it has."""
        guards = dict.fromkeys(self.guards)
        for condition in conditions:
            if condition is not TRUE:
                contradicts = guards and not condition.has & Has.CHECKED and ~condition in guards
                guards[FALSE if contradicts else condition] = None
        kept = tuple(guards)
        if len(kept) > MOST_GUARDS:
            kept = (all_in_turn(kept[:-1]), kept[-1])
        return Term(self.value, kept, self.support)

    def hardened(self) -> Term:
        """Return the same term, in a form that anything may multiply."""
        return self if self.support is TRUE else Term(self.value, self.guards).under(self.support)

    def substituted(self, values: dict[Expr, Expr], done: dict[Expr, Expr] | None = None) -> Term:
        """Replace variables. Calls with the same ``values`` may share ``done``, a copy of it."""
        if not values:
            return self
        variables = frozenset(values)
        value, support, *guards = rewrite_all(
            (self.value, self.support, *self.guards),
            enter=lambda node: not variables.isdisjoint(node.free),
            done=dict(values) if done is None else done,
        )
        return Term(value, (), support).under(*guards)

    def dense(self) -> Expr:
        """Return the value, with zeros where it is absent."""
        result, zero = self.value, fold.const(0, self.value.dtype)
        for guard in reversed(self.guards):
            result = fold.select(guard, result, zero)
        return result

    def presence(self) -> Expr:
        return all_in_turn((*self.guards, self.support))


def all_in_turn(conditions: Sequence[Expr]) -> Expr:
    """Return the conjunction that evaluates a condition only where those before it hold."""
    result: Expr = TRUE
    for condition in conditions:
        lazy = result is not TRUE and condition.has & (Has.READ | Has.CHECKED)
        result = fold.select(result, condition, FALSE) if lazy else result & condition
    return result


def grouped(terms: Iterable[Term], key: Callable[[Term], object]) -> list[list[Term]]:
    groups: dict[object, list[Term]] = {}
    for term in terms:
        groups.setdefault(key(term), []).append(term)
    return list(groups.values())


def add_terms(terms: Sequence[Term]) -> Term:
    """Return the sum as one term, under the guards that all begin with."""
    if len(terms) == 1:
        return terms[0]
    parts = [(term.value, term.support) for term in terms if not term.guards]
    branches = {
        group[0].guards[0]: add_terms([Term(term.value, term.guards[1:], term.support) for term in group])
        for group in grouped((term for term in terms if term.guards), lambda term: term.guards[0])
    }
    if not parts and len(branches) == 1:
        ((guard, inner),) = branches.items()
        return Term(inner.value, (guard, *inner.guards), inner.support)
    for guard in list(branches):
        if guard not in branches:
            continue
        taken, other = branches.pop(guard), branches.pop(~guard, None)
        value = fold.select(
            guard, taken.dense(), other.dense() if other else fold.const(0, taken.value.dtype)
        )
        if other:
            parts.append((value, fold.select(guard, taken.presence(), other.presence())))
        else:
            parts.append((value, all_in_turn((guard, taken.presence()))))
    values, supports = zip(*parts, strict=True)
    everywhere = any(support is TRUE for support in supports)
    return Term(
        functools.reduce(operator.add, values), (), TRUE if everywhere else fold.disjunction(supports)
    )


def pins(guards: Iterable[Expr]) -> dict[Expr, Expr]:
    """Map each axis that a guard such as ``j == labels[i]`` fixes, inside its range, to that guard."""
    found: dict[Expr, Expr] = {}
    for guard in guards:
        match guard:
            case Binary("==", Axis() as axis, Checked(_, extent) as index):
                if extent is axis.extent and axis.dom.min is fold.index(0) and axis not in index.free:
                    found.setdefault(axis, guard)
    return found
