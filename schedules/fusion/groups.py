"""Find the stages that can run together, row by row, from how they index each other.

A group has some *row* dimensions. Each member has one axis for each, and for one row it reads only
that same row of the other members. Its other axes are its own inner loops.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tedsl.analysis.access import axes_along, dimensions_along, nonunit
from tedsl.ir.expr import Axis
from tedsl.schedules.fusion.costs import volume
from tedsl.schedules.fusion.flow import Node, crosses
from tedsl.schedules.fusion.order import Order

Rows = tuple[Axis, ...]

_MOST_MEMBERS = 32


@dataclass(eq=False)
class Group:
    """``rows`` maps each member, producers first, to its row axes.

    A member that *reduces across rows* keeps the first ``kept`` row dimensions and reduces the others.
    It is complete only when the whole group is, so no member reads it.
    """

    anchor: Node
    rows: dict[Node, Rows]
    kept: int = 0

    def inner(self, node: Node) -> list[Axis]:
        """Return a member's other axes, leaving out those of one iteration."""
        own = set(self.rows[node])
        return [axis for axis in nonunit(node.axes) if axis not in own]

    def reduces_across_rows(self, node: Node) -> bool:
        return crosses(self.rows[node])

    def passes(self, apart: Collection[Node] = ()) -> dict[Node, int]:
        """Number the sweeps along a row. Members of one sweep need only the same element of each other.

        A member in ``apart`` has a loop to itself, so its readers come in a later sweep.
        """
        numbers: dict[Node, int] = {}
        for node in self.rows:
            earlier = [
                numbers[each] + (each in apart or not self.same_element(node, each))
                for each in node.reads
                if each in numbers
            ]
            numbers[node] = max(earlier, default=0)
        return numbers

    def same_element(self, reader: Node, producer: Node) -> bool:
        """Whether ``reader`` runs over the inner axes of ``producer``, in order, and reads it just there."""
        theirs, own = self.inner(producer), self.inner(reader)
        if not theirs or nonunit(producer.reduced):
            return not theirs
        found = reader.axes_along(producer, theirs)
        return (
            found is not None
            and len(found) == len(own)
            and all(a is b for a, b in zip(found, own, strict=True))
        )

    def is_internal(self, node: Node) -> bool:
        """Whether only members need the node, so that one row of it at a time is enough."""
        needed = bool(node.readers) and not node.is_output
        return needed and all(reader in self.rows for reader in node.readers)


def find_groups(
    nodes: Sequence[Node],
    eligible: Callable[[Node], bool],
    by_rows: Callable[[Node], bool],
    together: Sequence[Sequence[Node]] = (),
) -> list[Group]:
    """Put each ``eligible`` node in one group, so that the groups can run one after another.

    The heaviest reductions go first. One that ``by_rows`` accepts makes its spatial axes the rows. Any
    other node makes all its axes the rows, and gathers the stages that go element by element with it.
    The nodes of each of ``together`` already share a loop.
    """
    free = {node: None for node in nodes if not node.is_input and eligible(node)}
    reductions = [node for node in free if nonunit(node.reduced) and nonunit(node.spatial) and by_rows(node)]
    order = Order(nodes)
    for members in together:
        order.merge(members)
    groups = []
    for anchor in (*sorted(reductions, key=_weight), *sorted(free, key=_weight)):
        if anchor in free:
            whole_rows = any(anchor is each for each in reductions)
            rows = tuple(nonunit(anchor.spatial if whole_rows else anchor.axes))
            kept = len(nonunit(anchor.spatial)) if crosses(rows) else 0
            group = _grow(Group(anchor, {anchor: rows}, kept), free, order, narrow=not whole_rows)
            for member in group.rows:
                del free[member]
            order.merge(list(group.rows))
            groups.append(group)
    return sorted(groups, key=lambda group: group.anchor.number)


def _weight(node: Node) -> tuple[int, bool, bool]:
    reduced = set(node.reduced)
    along_memory = any(
        read.indices and not reduced.isdisjoint(read.indices[-1].free) for read in node.all_reads()
    )
    return -volume(node.axes), not reduced, not along_memory


def _grow(group: Group, free: dict[Node, None], order: Order, narrow: bool) -> Group:
    """Add the largest candidates first, each with everything that must run between it and the members."""
    candidates = _candidates(group, free, narrow) if group.rows[group.anchor] else group.rows
    for node in sorted(candidates, key=lambda node: -volume(node.axes)):
        if node not in group.rows:
            before, after = order.reach([*group.rows, node])
            if (before & after).bit_count() > _MOST_MEMBERS:
                continue
            needed = order.between([*group.rows, node])
            if all(each in candidates for each in needed):
                rows = {each: candidates[each] for each in needed}
                if all(_fits(each, rows) for each in needed):
                    group.rows = rows
    return group


def _fits(node: Node, rows: dict[Node, Rows]) -> bool:
    """Whether ``node`` reads only its own row of each member."""
    for producer in rows.keys() & node.reads.keys():
        if crosses(rows[producer]):
            return False
        if not node.keeps_step(rows[node], producer, rows[producer]):
            return False
    return True


def _candidates(group: Group, free: dict[Node, None], narrow: bool) -> dict[Node, Rows]:
    """Follow the rows through reads, in both directions, and across the tensors that two stages share."""
    found = dict(group.rows)
    pending = collections.deque(found)
    followed: set[Node] = set()

    def offer(node: Node, rows: Rows | None) -> None:
        if rows is None or node in found or node not in free or len(found) > 2 * _MOST_MEMBERS:
            return
        if narrow and len(nonunit(node.axes)) > len(rows):
            return
        if crosses(rows):
            kinds = [axis.kind == "spatial" for axis in rows]
            if kinds != [k < group.kept for k in range(len(rows))] or len(nonunit(node.spatial)) > group.kept:
                return
        found[node] = rows
        pending.append(node)

    def offer_readers(producer: Node, positions: tuple[int, ...]) -> None:
        if producer not in followed:
            followed.add(producer)
            for reader in producer.readers:
                offer(reader, axes_along(reader.reads[producer], positions))

    while pending:
        node = pending.popleft()
        if not crosses(found[node]):
            offer_readers(node, node.dimensions(found[node]))
        for producer, reads in node.reads.items():
            if (positions := dimensions_along(reads, found[node])) is not None:
                if producer in free:
                    offer(producer, tuple(producer.spatial[k] for k in positions))
                if narrow or len(reads[0].indices) > len(positions):
                    offer_readers(producer, positions)
    return found
