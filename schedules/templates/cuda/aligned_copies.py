"""Copy a factor whose rows have an odd length, so that each row starts at a multiple of 16 bytes.

Only aligned rows can be copied to shared memory asynchronously. One more pass over the factor costs less
than fetching it an element at a time, if its elements are used often enough.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tedsl.ir.expr import Read
from tedsl.lang.tensor import Tensor
from tedsl.schedules.fusion.chunks import Chunks
from tedsl.schedules.fusion.costs import estimate, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.contraction import Contraction
from tedsl.schedules.templates.cuda.machine import BLOCK, BLOCK_X, THREAD_X, bind
from tedsl.schedules.templates.cuda.warp_tiles import VECTOR
from tedsl.schedules.templates.request import Request

_LEAST_REUSE = 512
_LEAST_VECTOR = 4


def align_factors(
    products: Mapping[Node, Contraction], chunks: Chunks, request: Request
) -> dict[Node, Contraction]:
    """Return ``products`` with the copies as their factors. One copy serves all that use its tensor."""
    schedule = request.schedule
    uses: dict[Tensor, dict[Node, float]] = {}
    for node, found in products.items():
        if any(schedule[read.tensor]._inlined for read in found.factors):
            continue
        for read in (each for each in found.factors if _has_odd_rows(each, found)):
            if not schedule[read.tensor]._alignments:
                uses.setdefault(read.tensor, {})[node] = _reuse(node, read, chunks)
    result = dict(products)
    for tensor, users in uses.items():
        number = next(each.number for each in next(iter(users)).reads if each.stage is schedule[tensor])
        if request.choices.flag(f"stage{number}.aligned_copy", sum(users.values()) >= _LEAST_REUSE):
            copy = schedule.cache_read(tensor, "global", [node.stage for node in users])
            _copy_rows(schedule[copy])
            for node in users:
                a, b = (
                    Read(copy, each.indices) if each.tensor is tensor else each
                    for each in result[node].factors
                )
                result[node] = result[node]._replace(factors=(a, b))
    return result


def _has_odd_rows(read: Read, found: Contraction) -> bool:
    length = read.tensor.shape[-1]
    tiled = not read.indices[-1].free.isdisjoint((found.row, found.column, found.depth))
    return tiled and isinstance(length, int) and length % _LEAST_VECTOR != 0


def _reuse(node: Node, read: Read, chunks: Chunks) -> float:
    """Return the products for each element copied. What a chunk reads whole is copied again for each."""
    reuse = volume(node.axes) / max(math.prod(map(estimate, read.tensor.shape)), 1)
    part = chunks.part(node.stage)
    lacking = [axis for axis in part.sizes if axis not in read.free]
    return reuse * part.volume(lacking) / max(volume(lacking), 1)


def _copy_rows(copy: Stage) -> None:
    *outer, last = copy.op.axis
    copy.storage_align(outer[-1], VECTOR, 0)
    run, lanes = copy.split(last, VECTOR)
    block, thread = copy.split(copy.fuse(*outer, run), BLOCK)
    bind(copy, block, BLOCK_X)
    bind(copy, thread, THREAD_X)
    copy.vectorize(lanes)
