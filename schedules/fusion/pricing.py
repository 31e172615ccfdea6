"""What a region costs in time and memory, and so how large its chunks should be.

Time is counted in instructions for one element, as ``Node.cost`` is.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tedsl.analysis.access import nonunit
from tedsl.ir import fold
from tedsl.ir.dtypes import HALVES, byte_size, working_dtype
from tedsl.ir.expr import Axis, Const, Count, Expr
from tedsl.schedules.fusion.costs import estimate
from tedsl.schedules.fusion.flow import Node, crosses
from tedsl.schedules.fusion.phases import Region
from tedsl.schedules.fusion.sorts import is_sort

DEFAULT_BUDGET = 56 * 10**6
_UNKNOWN_SIZE = 2**13
"""What a size is taken to be if none was seen. To cut a small tensor costs little, and to store a large
one, much."""
_HEADROOM = 4
"""A size that was seen may grow, so its tensors count as this much larger."""
_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256)
_COLUMN_STEP, _LEAST_COLUMNS = 64, 16


class Prices(NamedTuple):
    """What a kind of machine charges."""

    caches: Sequence[tuple[int, float]]
    """The size of each cache, smallest first, and the price of moving a byte from it."""
    memory: float
    launch: float
    """For starting a stage once."""
    step: int
    """Chunks are multiples of this many rows, so that they hold whole tiles."""
    least: int = 1
    """The shortest chunk along an axis that a product tiles."""
    half_products: float = 1
    """How much faster a product of half types is."""
    least_summed_rows: int = 0
    """If each chunk adds to all of such a product, it has this many rows unless the user set a budget."""
    sort_copies: int = 0
    """How many times the memory of its keys a sort needs beside them."""

    def byte(self, working_set: float) -> float:
        return next((price for size, price in self.caches if working_set <= size), self.memory)


class Budget(NamedTuple):
    bytes: int
    is_given: bool

    def penalty(self, memory: float) -> float:
        """Return what time is multiplied by. The default gives way to a plan that is twice as fast."""
        if memory <= self.bytes:
            return 1
        return 1e6 * (memory / self.bytes) ** 8 if self.is_given else 2 + memory / (32 * self.bytes)


class Quote(NamedTuple):
    score: float
    sizes: tuple[int, ...]
    time: float
    memory: float
    loop_time: float = 0
    """The part of the time that goes on launches and on moving chunks."""
    chunk: float = 0
    """The part of the memory that chunks take."""


def length(extent: Expr) -> int:
    if isinstance(extent, Const):
        return extent.value
    return (
        estimate(extent) if all(each.hint for each in extent.free) else max(estimate(extent), _UNKNOWN_SIZE)
    )


def elements(axes: Sequence[Axis]) -> int:
    return math.prod(length(axis.extent) for axis in axes)


def stored_bytes(node: Node) -> int:
    return sum(
        math.prod(length(fold.index(extent)) for extent in tensor.shape)
        * byte_size(working_dtype(tensor.dtype))
        for tensor in node.stage.origin_op.outputs
    )


def feared_bytes(node: Node) -> int:
    sizes = (size for axis in node.spatial for size in axis.extent.free)
    # The rows that a mask keeps are no more than all the rows.
    may_grow = any(not isinstance(size, Count) or size.axis.extent.free for size in sizes)
    return stored_bytes(node) * (_HEADROOM if may_grow else 1)


class Pricing(NamedTuple):
    prices: Prices
    budget: Budget
    nodes: Sequence[Node]
    whole: Collection[Node]
    """The large tensors that are stored whole unless a region makes them transient."""
    large: Collection[Node]
    """Those too that need no memory as long as their row groups stay together."""
    is_alone: Callable[[Node], bool]
    """Whether a stage gets a loop nest of its own, so that what it reads and writes is in memory."""
    in_registers: Collection[Node] = ()

    def work(self, node: Node) -> float:
        if not (node.reduced and self.is_alone(node)):
            return elements(node.axes) * node.cost
        # Operands stay in registers, and a product fuses with its sum.
        instructions = max((node.cost - len(node.all_reads()) - 1) // 2, 1)
        return elements(node.axes) * instructions / (self.prices.half_products if _is_half(node) else 1)

    def traffic(self, node: Node, working_set: float) -> float:
        return stored_bytes(node) * (1 + len(node.readers)) * self.prices.byte(working_set)

    def _basics(self, whole: Collection[Node]) -> tuple[float, float]:
        """Return the time of every stage once and of the whole tensors, and the memory of those."""
        memory = sum(feared_bytes(node) * self._copies(node) for node in whole)
        time = sum(map(self.work, self.nodes)) + sum(self.traffic(node, memory) for node in whole)
        return time, memory

    def without_chunks(self) -> Quote:
        time, memory = self._basics(self.whole)
        return Quote(time * self.budget.penalty(memory), (), time, memory)

    def quotes(self, region: Region, seed: Node) -> list[Quote]:
        """Return the region's price for each size of chunk, the best first."""
        time, memory = self._basics(
            {*self.whole, *region.touched().intersection(self.large)} - region.transient
        )
        time += sum(self.work(node) * (region.repeats(node) - 1) for node in region.transient)
        buffers = [self._buffers(phase, region) for phase in region.phases]
        held = [sum(stored_bytes(node) * self._copies(node) for node in each) for each in buffers]
        moved = [sum(stored_bytes(node) * (1 + n) for node, n in each.items()) for each in buffers]
        launches = sum(len(each) + 2 for each in buffers) * self.prices.launch
        repeated = self._repeated_traffic(region)
        lengths = [length(axis.extent) for axis in region.cut[seed]]
        least = self._least_rows(region)
        found = []
        tiled = {k for lacked in repeated for k in lacked}
        options = (self._sizes(axis, seed, k in tiled) for k, axis in enumerate(region.cut[seed]))
        for sizes in itertools.product(*options):
            counts = [max(-(-whole // size), 1) for whole, size in zip(lengths, sizes, strict=True)]
            share = math.prod(sizes) / max(math.prod(lengths), 1)
            total = time + launches * math.prod(counts)
            total += sum(
                count * self.prices.byte(size * share) for count, size in zip(moved, held, strict=True)
            )
            total += sum(cost * math.prod(counts[k] for k in lacked) for lacked, cost in repeated.items())
            chunk = max(held) * share
            charged = memory + (0 if sizes == (least,) else chunk)
            score = total * self.budget.penalty(charged)
            found.append(Quote(score, sizes, total, memory + chunk, total - time, chunk))
        # However much must be stored anyway, a chunk stays within the budget, or as near as it can.
        most = memory + max(self.budget.bytes, min((each.memory - memory for each in found), default=0))
        return sorted(each for each in found if each.memory <= most or each.sizes == (least,))

    def _copies(self, node: Node) -> int:
        return 1 + self.prices.sort_copies * any(is_sort(reader.stage) for reader in node.readers)

    def _buffers(self, phase: Sequence[Node], region: Region) -> dict[Node, int]:
        """Return the tensors of which a whole chunk is held, with the number of their readers.

        Between two stages that go row by row, one row is enough.
        """

        def is_apart(node: Node) -> bool:
            shares_loop = crosses(region.cut[node]) or node.is_output
            return self.is_alone(node) or shares_loop or bool(node.reduced and region.repeats(node) > 1)

        found = {}
        for node in phase:
            readers = [each for each in node.readers if each in phase]
            is_held = node in region.transient and node not in self.in_registers
            if is_held and (is_apart(node) or any(map(is_apart, readers))):
                found[node] = len(readers)
        return found

    def _repeated_traffic(self, region: Region) -> Mapping[tuple[int, ...], float]:
        """Price what every chunk along some axes touches again: operands, and sums across chunks."""
        costs: dict[tuple[int, ...], float] = collections.defaultdict(float)
        for node in itertools.chain.from_iterable(region.phases):
            touched = [(read.dtype, read.free, 1) for read in node.all_reads()]
            summed = working_dtype(node.stage.output().dtype), set(node.spatial), 2
            for dtype, used, times in (*touched, summed):
                if lacked := tuple(k for k, axis in enumerate(region.cut[node]) if axis not in used):
                    size = elements([axis for axis in node.axes if axis in used]) * byte_size(dtype)
                    # Fetching an operand overlaps with the arithmetic on it, but it is packed again too.
                    costs[lacked] += times * size * (self.prices.byte(size) + 2) / 2
        return costs

    def _least_rows(self, region: Region) -> int:
        summed = [node for phase in region.phases for node in phase if crosses(region.cut[node])]
        applies = not self.budget.is_given and any(self.is_alone(node) and _is_half(node) for node in summed)
        return self.prices.least_summed_rows if applies else 0

    def _sizes(self, axis: Axis, seed: Node, is_tiled: bool) -> list[int]:
        step = self.prices.step
        is_last = axis is nonunit(seed.spatial)[-1]
        step = math.lcm(step, _COLUMN_STEP) if is_last else step
        least = max(self.prices.least if is_tiled or is_last else 1, _LEAST_COLUMNS * is_last)
        short = [size for size in (1, 2, 4, 8, 16, 32, 64) if least <= size < step]
        sizes = [*short, *(count * step for count in _STEPS)]
        if isinstance(axis.extent, Const):
            return [size for size in sizes if size < axis.extent.value]
        return [size for size in sizes if size < max(2 * length(axis.extent), step + 1)]


def _is_half(node: Node) -> bool:
    return any(read.dtype in HALVES for read in node.all_reads())
