"""What the GPU templates know of the machine, and how they bind loops to it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis, Read
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Stage
from tedsl.schedules.threads import thread_axis
from tedsl.target import Target

BLOCK = 256
WARP = 32
BLOCK_X, BLOCK_Y, CLUSTER = "blockIdx.x", "blockIdx.y", "clusterIdx.x"
THREAD_X, THREAD_Y = "threadIdx.x", "threadIdx.y"
_WIDEST_ACCESS = 16
_MOST_LANES = 8


def bind(stage: Stage, axis: Axis, tag: str) -> None:
    stage.bind(axis, thread_axis(tag))


def split_into(stage: Stage, loop: Axis, extents: Sequence[int]) -> list[Axis]:
    """Return an outer loop, and one of each extent inside it. Only the first split needs a guard."""
    loops = []
    for position in range(len(extents)):
        outer, loop = stage.split(loop, math.prod(extents[position:]))
        loops.append(outer)
    return [*loops, loop]


def power_of_two(count: float, least: int, most: int) -> int:
    """Return the first power of two that reaches ``count``, kept between ``least`` and ``most``."""
    size = least
    while size < min(count, most):
        size *= 2
    return size


def is_foreseen(axes: Iterable[Axis]) -> bool:
    """Whether the estimates of these extents are no mere guess: each is constant, or has hints."""
    return all(size.hint for axis in axes for size in axis.extent.free)


def threads_to_fill(target: Target) -> int:
    """Return how many threads keep enough loads in flight to use the memory's bandwidth."""
    return target.sm_count * target.max_threads_per_sm // 2


def widest_block(steps: int) -> int:
    """Return the threads for a sum that one block does alone. The whole GPU waits for its loads."""
    return 2 * BLOCK if steps > 16 * BLOCK else BLOCK


def is_only_read(node: Node, read: Read) -> bool:
    """Whether ``node`` reads the tensor nowhere else, so that a copy of this one box can serve it."""
    return sum(each.tensor is read.tensor for each in node.all_reads()) == 1


def runs_along(access: Read, axis: Axis) -> bool:
    """Whether ``axis`` moves through the last dimension that has more than one element."""
    moving = [index for index in access.indices if index.free]
    return bool(moving) and axis in moving[-1].free


def is_one_run(access: Read, axes: Sequence[Axis]) -> bool:
    """Whether ``axes`` are the whole of the last dimensions of an access, in order."""
    last = zip(access.indices[::-1], access.tensor.shape[::-1], axes[::-1], strict=False)
    whole = sum(index is axis and fold.index(extent) is axis.extent for index, extent, axis in last)
    return whole == len(axes)


def access_lanes(streams: Iterable[Read]) -> int:
    """Return how many elements make the narrowest of ``streams`` one widest access."""
    sizes = [byte_size(access.dtype) for access in streams]
    data = [size for size in sizes if size > 1] or sizes  # A mask is not worth doubling the registers for.
    return min(_WIDEST_ACCESS // min(data, default=_WIDEST_ACCESS), _MOST_LANES)
