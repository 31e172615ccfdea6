"""Which stages must run before which, so that those that share a loop leave none stranded between them."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.schedules.fusion.flow import Node


class Order:
    """Which nodes lie before and after which, as bit sets, with finished groups counted as one node."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.before = [1 << node.number for node in nodes]
        self.after = list(self.before)
        for node in nodes:
            for producer in node.reads:
                self.before[node.number] |= self.before[producer.number]
        for node in reversed(nodes):
            for reader in node.readers:
                self.after[node.number] |= self.after[reader.number]

    def reach(self, members: Sequence[Node]) -> tuple[int, int]:
        before = after = 0
        for member in members:
            before, after = before | self.before[member.number], after | self.after[member.number]
        return before, after

    def between(self, members: Sequence[Node]) -> list[Node]:
        before, after = self.reach(members)
        return self._listed(before & after)

    def merge(self, members: Sequence[Node]) -> None:
        if len(members) > 1:
            before, after = self.reach(members)
            for node in self._listed(after):
                self.before[node.number] |= before
            for node in self._listed(before):
                self.after[node.number] |= after

    def _listed(self, bits: int) -> list[Node]:
        found = []
        while bits:
            found.append(self.nodes[(bits & -bits).bit_length() - 1])
            bits &= bits - 1
        return found
