"""What the steps that schedule one group have in common."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis, Read
from tedsl.schedules.fusion.chunks import Part
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, is_constant, tensor_bytes
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.legality import is_movable
from tedsl.schedules.templates.cpu.long_rows import splits_rows
from tedsl.schedules.templates.cpu.machine import MOST_LANES, register_lanes
from tedsl.schedules.templates.cpu.storage import is_donated
from tedsl.schedules.templates.request import Request
from tedsl.target import LINE_BYTES

SHORT_ROW = 32


class Plan:
    """A group being scheduled, or the ``part`` of it that one chunk covers."""

    def __init__(self, group: Group, request: Request, part: Part) -> None:
        self.group, self.request, self.schedule, self.part = group, request, request.schedule, part
        self.members = list(group.rows)
        self.exposed = [
            node for node in self.members if not group.is_internal(node) or not is_movable(node.stage)
        ]
        """The members that are stored whole. The others are computed inside the loops that these share."""
        self.in_turn = not part and bool(group.inner(group.anchor)) and splits_rows(group.anchor, request)
        """Whether the rows run one after another, and the threads share each sweep."""
        self.native = register_lanes(self.members, request.target)
        self.stages = {node: node.stage for node in self.members}
        """For a member that reduces across rows, this becomes the stage of its partial results."""

    def pick(self, knob: str, options: Sequence[int], default: int) -> int:
        return self.request.choices.pick(f"{self.group.anchor.key}.{knob}", options, default)

    def flag(self, knob: str, default: bool) -> bool:
        return self.request.choices.flag(f"{self.group.anchor.key}.{knob}", default)

    def registers(self, nodes: Sequence[Node]) -> int:
        """Return how many vectors one iteration takes: enough to hide latency, too few to spill."""
        cost = sum(node.cost for node in nodes)
        if "avx512f" not in self.request.target.features:
            # The math functions are then longer chains, and waiting for them costs more than spilling.
            cost //= 2
        return 1 if cost > 6 * TRANSCENDENTAL else 2 if cost > 2 * TRANSCENDENTAL else 4

    def most_streamed_lanes(self) -> int:
        """Memory takes a steady trickle of lines better than bursts, so a step streams no more than two."""
        streamed = (node for node in self.exposed if self.group.inner(node) and self.streams(node))
        sizes = [byte_size(node.stage.output().dtype) for node in streamed]
        return 2 * LINE_BYTES // max(sizes) if sizes else MOST_LANES

    def accesses(self, node: Node) -> list[Read]:
        """Return what a member touches in each iteration: a reduction stores only at its end."""
        return node.all_reads() if node.reduced else node.accesses()

    def streams(self, node: Node) -> bool:
        """Whether a result is too large for the caches, and is not written over lines that were just used."""
        tensor, target = node.stage.output(), self.request.target
        shares = node.stage._stored_in is not None or any(
            each.stage._stored_in is tensor for each in node.reads
        )
        reread = any(reader in self.group.rows for reader in node.readers)
        if self.part or node.reduced or shares or reread or is_donated(node, self.request):
            return False
        size = tensor_bytes(tensor)
        if size <= target.l2_bytes:
            return False
        # The inputs pass through the same cache, which nothing gets all of.
        traffic = size + sum(tensor_bytes(each.stage.output()) for each in self.large_inputs())
        crowded = 4 * traffic >= 3 * target.l3_bytes and 4 * size >= target.l3_bytes and not self.in_turn
        return self.flag("stream", crowded if is_constant(node.spatial) else size >= target.l3_bytes)

    def large_inputs(self) -> list[Node]:
        """Return what the group reads row by row, and is too large to wait in the nearest caches."""
        group, large = self.group, self.request.target.l2_bytes // 2

        def by_rows(node: Node, read: Read) -> bool:
            inner: Sequence[Axis] = group.inner(node) or node.axes
            return read.free.issuperset(group.rows[node]) and not read.free.isdisjoint(inner)

        found = {
            source: None
            for node in self.members
            for source, reads in node.reads.items()
            if source not in group.rows
            and any(by_rows(node, r) and tensor_bytes(r.tensor) > large for r in reads)
        }
        return list(found)

    def sweeps(self) -> list[list[Node]]:
        """Return the members that have inner loops, in sets that can share them."""
        group = self.group
        wide = [node for node in self.members if group.inner(node)]

        def is_whole(node: Node) -> bool:
            readers = (reader for reader in node.readers if reader in group.rows)
            return bool(node.reduced) or any(group.same_element(reader, node) for reader in readers)

        apart = {node for node in wide if node in self.exposed or not is_whole(node)}
        passes = group.passes(apart)
        sweeps: dict[object, list[Node]] = {}
        for node in wide:
            key = (
                node if node in apart else (passes[node], *(axis.extent.serial for axis in group.inner(node)))
            )
            sweeps.setdefault(key, []).append(node)
        return list(sweeps.values())


def heaviest(sweeps: Sequence[Sequence[Node]]) -> Sequence[Node]:
    return max(sweeps, key=lambda sweep: sum(node.work for node in sweep))
