"""The proof that lets two stages share loops: what one reads, the other wrote in the same iteration.

``compute_with`` asks for it when it is called. Freezing asks again, when each stage's region is known.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from tedsl.ir import fold
from tedsl.ir.cached import cached_property
from tedsl.ir.expr import ONE, ZERO, Axis, Const, Expr, Has, Read, Reduce, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import substitute, substitute_all
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.relations import (
    Align,
    Fuse,
    IterationSpace,
    Split,
    counterparts,
    descendants,
    extents_down,
    values_down,
    values_up,
)


class Traversal(Protocol):
    """How a stage's loops walk its axes. The fields mean what those of lowering's ``Nest`` do."""

    expressions: tuple[Expr, ...]
    starts: dict[Axis, Expr]
    extents: dict[Axis, Expr]
    shift: Expr

    @property
    def stage(self) -> IterationSpace: ...

    @property
    def point(self) -> dict[Axis, Expr]: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def variables(self) -> Mapping[Axis, Var]:
        """The variable of each leaf, outermost first. Stages that share a loop have the same one."""


class Whole:
    """The traversal of a stage that computes all of its tensor, with ``variables`` for its first loops."""

    def __init__(self, stage: IterationSpace, variables: Sequence[Var] = ()) -> None:
        roots = stage.roots()
        self.stage, self.expressions = stage, stage.op.expressions
        self.variables = dict(zip(stage.leaves, (*variables, *stage.leaves[len(variables) :]), strict=True))
        self.starts = {axis: axis.dom.min for axis in roots}
        self.extents = extents_down(stage.relations, roots)
        self.shift: Expr = ZERO

    @cached_property
    def _values(self) -> tuple[dict[Axis, Expr], dict[Expr, Axis]]:
        return values_up(self.stage.relations, self.extents, self.variables)

    @cached_property
    def point(self) -> dict[Axis, Expr]:
        return {axis: start + self._values[0][axis] for axis, start in self.starts.items()}

    @cached_property
    def facts(self) -> Facts:
        facts = Facts()
        for leaf, variable in self.variables.items():
            facts = facts.within(variable, ZERO, self.extents[leaf])
        return facts.assuming(simplify(fold.conjunction(self._values[1]), facts))


def reads_own_iteration(reader: Traversal, read: Read, writer: Traversal, count: int) -> bool:
    """Whether the element that is read is written in the same iteration of the writer's first loops."""
    private = list(writer.variables.values())[count:]
    if not isinstance(writer.stage.op, ComputeOp) or not writer.shift.free.isdisjoint(private):
        return False
    proofs = _scheduled_alike, _is_current, _inverts_to_itself  # The cheapest first.
    return any(proof(reader, read, writer, count) for proof in proofs)


def _scheduled_alike(reader: Traversal, read: Read, writer: Traversal, count: int) -> bool:
    """Whether the two made the writer's first ``count`` loops from equal axes, by the same steps."""
    equal = {
        axis: index
        for axis, index in zip(writer.stage.op.axis, read.indices, strict=True)
        if isinstance(index, Axis)
        and reader.starts[index] is writer.starts[axis]
        and reader.extents[index] is writer.extents[axis]
    }
    paired = counterparts(writer.stage.relations, reader.stage.relations, equal)
    theirs: dict[Expr | None, Var] = dict(reader.variables.items())
    return all(theirs.get(paired.get(leaf)) is own for leaf, own in list(writer.variables.items())[:count])


def _is_current(reader: Traversal, read: Read, writer: Traversal, count: int) -> bool:
    """Whether the read names, term for term, the row that the writer's first ``count`` loops stand at.

    Unless an inner loop is split again, the loops reach each row once, so that iteration writes it.
    """
    stage, shared = writer.stage, set(list(writer.variables.values())[:count])
    rows = {
        axis: index
        for axis, index in zip(stage.op.axis, read.indices, strict=True)
        if shared & writer.point[axis].free
    }
    derived = descendants(stage.relations, rows)
    cuts = [each for each in stage.relations if not isinstance(each, Fuse) and each.parent in derived]
    inner = descendants(stage.relations, (each.inner for each in cuts if isinstance(each, Split)))
    leading = [leaf in derived for leaf in stage.leaves] == [k < count for k in range(len(stage.leaves))]
    if not leading or any(each.parent in inner for each in cuts):
        return False
    facts = reader.facts
    return not any(isinstance(each, Align) for each in cuts) and all(
        simplify(substitute(index, reader.point), facts) is simplify(writer.point[axis], facts)
        for axis, index in rows.items()
    )


def _inverts_to_itself(reader: Traversal, read: Read, writer: Traversal, count: int) -> bool:
    """Find the iteration that writes the element, by undoing the writer's splits and fuses."""
    stage, indices = writer.stage, substitute_all(read.indices, reader.point)
    roots = {axis: index - writer.starts[axis] for axis, index in zip(stage.op.axis, indices, strict=True)}
    # Along an axis with one element, even an index from data can only mean that one.
    roots |= {axis: ZERO for axis in stage.op.axis if axis.extent is ONE and writer.starts[axis] is ZERO}
    roots |= dict.fromkeys(stage.units, ZERO)
    written = values_down(stage.relations, writer.extents, roots, writer.shift)
    return all(
        leaf in written
        and not written[leaf].has & (Has.READ | Has.CHECKED)
        and any(known.proves(simplify(written[leaf] == own, known)) for known in _knowledge(reader, writer))
        for leaf, own in list(writer.variables.items())[:count]
    )


def _knowledge(reader: Traversal, writer: Traversal) -> Iterator[Facts]:
    """Yield ever more of what holds wherever the read is made.

    More facts do not always prove more: they may simplify an extent past recognition.
    """
    yield (facts := reader.facts)
    first = reader.expressions[0] if reader.expressions else None
    if isinstance(first, Reduce) and not isinstance(first.where, Const) and not first.where.has & Has.READ:
        yield (facts := facts.assuming(simplify(substitute(first.where, reader.point), facts)))
    # Nothing is read if either is empty.
    lengths = (each.extents[axis] for each in (reader, writer) for axis in each.point)
    yield facts.assuming(fold.conjunction(length > 0 for length in lengths))
