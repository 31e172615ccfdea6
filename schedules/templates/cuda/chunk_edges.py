"""What a loop over chunks needs on a GPU, where the host runs it, and each stage inside is a launch."""

from __future__ import annotations

from tedsl.analysis.access import nonunit
from tedsl.schedules.fusion.chunks import Chunks, Part
from tedsl.schedules.fusion.costs import estimate, is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.templates.cuda.machine import BLOCK, BLOCK_X, THREAD_X, WARP, bind, power_of_two
from tedsl.schedules.templates.cuda.tiles import find_tiles
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_TILE = 64 * 64
_LEAST_DEPTH = 256


def deal_depth(node: Node, chunks: Chunks, request: Request) -> bool:
    """Cut a deep sum in pieces if a chunk's tiles are too few to fill the GPU, and say whether it was."""
    part, found = chunks.part(node.stage), find_tiles(node)
    if not part or part.shared or found is None or not is_constant([found.depth]):
        return False
    tiles = max(part.volume(node.spatial) // _TILE, 1)
    depth = estimate(found.depth.extent)
    pieces = min(2 * request.target.sm_count // tiles, depth // _LEAST_DEPTH)
    if pieces < 2:
        return False
    piece = node.stage.split(found.depth, -(-depth // (pieces * WARP)) * WARP)[0]
    partial = request.schedule[request.schedule.rfactor(node.stage.output(), piece)]
    own = dict(zip(node.spatial, partial.op.axis[1:], strict=True))
    chunks.add(partial, Part({own[axis]: size for axis, size in part.sizes.items()}), beside=node.stage)
    return True


def schedule_chunk_edge(node: Node, part: Part) -> None:
    """Give each result a thread, or a block if it sums along a row."""
    stage = node.stage
    own = stage.leaf_iter_vars[len(part.shared) :]
    spatial, reduced = ([axis for axis in own if axis.kind == kind] for kind in ("spatial", "reduce"))
    order_first(stage, (*part.shared, *spatial))
    block = fused(stage, spatial)
    if not set(nonunit(reduced)) <= set(part.inner.values()):
        thread = stage.split(fused(stage, reduced), power_of_two(volume(reduced), WARP, BLOCK))[1]
    else:
        block, thread = stage.split(block, power_of_two(volume(spatial), WARP, BLOCK))
    bind(stage, block, BLOCK_X)
    bind(stage, thread, THREAD_X)
