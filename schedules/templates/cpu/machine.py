"""Sizes that follow from the CPU: lanes, and the work that is worth a thread."""

from __future__ import annotations

from collections.abc import Iterable

from tedsl.ir.dtypes import FLOATS, byte_size, working_dtype
from tedsl.schedules.fusion.flow import Node
from tedsl.target import Target

MOST_LANES = 64
TASK_WORK = 2**19
"""Scalar instructions in one task: microseconds of vector code, well above the cost of handing it out."""
LEAST_PARALLEL_WORK = 2**19


def register_lanes(nodes: Iterable[Node], target: Target) -> int:
    """Return how many of the widest floats that ``nodes`` compute fill a register."""
    dtypes = [dtype for node in nodes for dtype in node.stage.op.dtypes if dtype in FLOATS]
    return target.vector_bytes // max((byte_size(working_dtype(dtype)) for dtype in dtypes), default=4)


def fitted(lanes: int, extent: int) -> int:
    """Return ``lanes``, or the fewest that still cover ``extent``."""
    return min(lanes, MOST_LANES, 1 << max(extent - 1, 0).bit_length())
