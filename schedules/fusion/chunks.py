"""Loops over chunks, as the templates of both targets see them.

The stages that outlive a chunk *share* the loops, through ``compute_with``. The rest are computed
*inside* them, and store one chunk. A template schedules every stage as it would anyway, leaving the
shared loops outermost, and then calls ``Chunks.close``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.costs import estimate
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group, find_groups
from tedsl.schedules.fusion.sorts import sort_of
from tedsl.schedules.stage import Stage


class Part(NamedTuple):
    """What one chunk covers of a stage. ``WHOLE``, which is false, covers all of it."""

    sizes: Mapping[Axis, int] = {}
    """The iterations of each axis that is cut. Blocks must divide these, or they would run into the next."""
    inner: Mapping[Axis, Axis] = {}
    """The loop that runs those iterations, in a stage that shares the loops over chunks."""
    shared: tuple[Axis, ...] = ()
    """The loops over chunks, in a stage that shares them. They stay outermost."""

    def __bool__(self) -> bool:
        return bool(self.sizes)

    def size(self, axis: Axis) -> int:
        return self.sizes.get(axis) or estimate(axis.extent)

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.size, axes))

    def multiple(self, axes: Iterable[Axis]) -> int:
        """Return what a block of the fused ``axes`` must divide, or 0 if none of them is cut."""
        cut = [self.sizes[axis] for axis in axes if axis in self.sizes]
        return math.prod(cut) if cut else 0

    def loop(self, axis: Axis) -> Axis:
        return self.inner.get(axis, axis)


WHOLE = Part()


@dataclass
class Chunks:
    """Each chunked stage's part, and for each loop over chunks its stages, producers first."""

    parts: dict[Stage, Part] = field(default_factory=dict)
    loops: list[list[Stage]] = field(default_factory=list)
    original: frozenset[Stage] = frozenset()
    """The stages that there were before the template added its own."""
    repeated: set[Stage] = field(default_factory=set)
    """Reductions that several phases compute. They fuse with nothing, so that all round alike."""
    in_outputs: dict[Stage, Stage] = field(default_factory=dict)
    """Large tensors that can be kept in the output that is made from them."""

    def part(self, stage: Stage) -> Part:
        return self.parts.get(stage, WHOLE)

    def shares_loop(self, stage: Stage) -> bool:
        return bool(self.part(stage).shared)

    def add(self, stage: Stage, part: Part, beside: Stage) -> None:
        """Take in a stage that was split off a member before grouping."""
        self.parts[stage] = part
        next(members for members in self.loops if beside in members).insert(0, stage)

    def members(self, nodes: Sequence[Node]) -> list[list[Node]]:
        return [[node for node in nodes if node.stage in stages] for stages in self.loops]

    def groups(
        self, nodes: Sequence[Node], eligible: Callable[[Node], bool], by_rows: Callable[[Node], bool]
    ) -> list[Group]:
        """Do as ``find_groups``, with each group wholly outside the loops, or wholly inside one."""
        loops = self.members(nodes)
        found = find_groups(
            nodes, lambda node: node.stage not in self.parts and eligible(node), by_rows, loops
        )
        for members in loops:
            inside = {node for node in members if not self.shares_loop(node.stage) and eligible(node)}
            apart = [x for x in members if x in inside and (x.stage in self.repeated or sort_of(x.stage))]
            for together in inside.difference(apart), *({node} for node in apart):
                found += find_groups(nodes, together.__contains__, by_rows)
        return found

    def close(self) -> None:
        """Fuse the shared loops, and move into them the other stages, with any that scheduling added."""
        for stage, output in self.in_outputs.items():
            if not stage._alignments and not stage._storage_order:
                stage.store_in(output.output())
        for members in self.loops:
            *followers, leader = filter(self.shares_loop, members)
            loop = self.parts[leader].shared[-1]
            for stage in followers:
                stage.compute_with(leader, loop)
            schedule, inside = leader._schedule, set(members)
            for stage in reversed(schedule.stages):
                if stage not in self.original and inside.issuperset(schedule._readers(stage)):
                    inside.add(stage)
                placed = stage._at or stage._with or stage._inlined or self.shares_loop(stage)
                # A sort takes its keys along.
                if stage in inside and not placed and sort_of(stage) in (None, stage):
                    stage.compute_at(leader, loop)
