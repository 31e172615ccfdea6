"""Which stages can run in loops over chunks, and in how many phases. Legality only: cost comes later.

Some axes of a large tensor are *cut* into chunks, and followed through the reads in both directions. A
large tensor whose readers all keep step with it is *transient*: one chunk of it at a time is enough.
A stage that needs a complete result of the loop, such as a sum across chunks, belongs to the next
*phase*, which is another loop, and computes again the transient tensors that it needs.
"""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tedsl.analysis.access import dimensions_along
from tedsl.ir.expr import Axis, Has, Read
from tedsl.schedules.fusion import sorts
from tedsl.schedules.fusion.flow import Node, crosses

Cut = dict[Node, tuple[Axis, ...]]
"""Each stage's axes that the loops over chunks run along, outermost first."""


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    free: Collection[Node]
    """The stages that may go into a loop."""
    large: Collection[Node]
    loops: Sequence[Sequence[Node]]
    """The members of the loops that exist already."""

    def predecessors(self) -> dict[Node, list[Node]]:
        """Return each node, producers first, with all that it waits for. A loop waits as one."""
        before = {node: list(node.reads) for node in self.nodes}
        if not self.loops:
            return before
        for members in self.loops:
            outside = [each for node in members for each in node.reads if each not in members]
            before |= dict.fromkeys(members, outside)
        return {node: before[node] for node in graphlib.TopologicalSorter(before).static_order()}


@dataclass(frozen=True)
class Region:
    cut: Cut
    transient: frozenset[Node]
    phases: list[list[Node]]
    """The stages of each loop, producers first. Only transient ones appear in several."""
    late: frozenset[Node]
    """The transient stages that run in a later phase than they could, and so may be worth storing."""

    def touched(self) -> set[Node]:
        """Return what the loops compute or read. Of those, all but the transient ones exist whole."""
        return {each for phase in self.phases for node in phase for each in (node, *node.reads)}

    def repeats(self, node: Node) -> int:
        return sum(node in phase for phase in self.phases)

    def holds_sorts_with_keys(self) -> bool:
        """Whether each sort is in one phase at most, and there only if its keys are made for it."""
        members = [node for phase in self.phases for node in phase if sorts.sort_of(node.stage)]
        pairs = [(node, *node.reads) for node in members if sorts.is_sort(node.stage)]
        return len(set(members)) == len(members) == 2 * len(pairs) and all(
            keys in self.transient and not sort.is_output for sort, keys in pairs
        )


def follow(seed: Node, axes: Sequence[Axis], graph: Graph) -> Cut:
    """Large tensors go first, so that a small one that is read crosswise cannot mislead."""
    cut: Cut = {seed: tuple(axes)}
    pending = collections.deque(cut)
    while pending:
        node = pending.popleft()
        found: dict[Node, tuple[Axis, ...] | None] = {}
        for reader in () if crosses(cut[node]) else node.readers:
            found[reader] = reader.axes_along(node, cut[node])
        for producer, reads in node.reads.items():
            if producer in graph.large and (dimensions := dimensions_along(reads, cut[node])) is not None:
                found[producer] = tuple(producer.spatial[each] for each in dimensions)
        for other, own in found.items():
            if own is not None and other not in cut and other in graph.free and sorts.allows(other, own):
                cut[other] = own
                (pending.appendleft if other in graph.large else pending.append)(other)
    return cut


def objection(node: Node, cut: Cut) -> str | None:
    """Say why all of a tensor must exist at once, if it must."""
    if crosses(cut[node]):
        return "it sums across the chunks"
    for reader in node.readers:
        if reader not in cut or not reader.keeps_step(cut[reader], node, cut[node]):
            accesses = ", ".join(map(_shown, reader.reads[node][:2]))
            how = f"reads {accesses}" if accesses else "takes all of it"
            return f"{reader.stage.name!r} {how}, which no chunk of it can serve"
    return None


def _shown(read: Read) -> str:
    indices = ("<from data>" if index.has & Has.READ else str(index) for index in read.indices)
    return f"{read.tensor.name}[{', '.join(indices)}]"


def find_region(cut: Cut, graph: Graph, stored: Collection[Node] = ()) -> Region:
    """Put each stage in the first phase that it can run in. ``stored`` tensors are not made transient."""
    transient = frozenset(
        node for node in cut if node in graph.large and node not in stored and not objection(node, cut)
    )
    phase: dict[Node, int] = {}
    looped: set[Node] = set()
    for node, before in graph.predecessors().items():
        in_step = {
            each
            for each in (before if node in cut else ())
            if each in looped and node.keeps_step(cut[node], each, cut[each])
        }
        phase[node] = max(
            (phase[each] + (each in looped and each not in in_step) for each in before), default=0
        )
        if node in transient or any(each in transient or phase[each] == phase[node] for each in in_step):
            looped.add(node)

    sinks: dict[int, list[Node]] = {}
    for node in cut:
        if node not in transient and not transient.isdisjoint(node.reads):
            sinks.setdefault(phase[node], []).append(node)
    phases = []
    late: set[Node] = set()
    for number, pending in sorted(sinks.items()):
        members = set(pending)
        while pending:
            for each in pending.pop().reads:
                if each not in members and (each in transient or (each in looped and phase[each] == number)):
                    members.add(each)
                    pending.append(each)
        phases.append(sorted(members, key=lambda node: node.number))
        late.update(node for node in members if phase[node] < number)
    return Region(cut, transient, phases, frozenset(late))
