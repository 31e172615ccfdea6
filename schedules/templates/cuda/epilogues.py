"""Find the stage that finishes a product element by element, so that one launch can compute both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tedsl.analysis.access import nonunit
from tedsl.ir.expr import Axis
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.chunks import Chunks
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.legality import is_movable
from tedsl.schedules.templates.request import Request


class Epilogue(NamedTuple):
    """``axes`` gives, for each axis of the product, the one of ``node`` that runs along it."""

    node: Node
    axes: Mapping[Axis, Axis]


def find_epilogue(product: Node, chunks: Chunks, request: Request) -> Epilogue | None:
    """Return the only reader of ``product``, if each of its elements reads one element, and no other does."""
    if product.is_output or len(product.readers) != 1 or not is_movable(product.stage):
        return None
    (reader,) = product.readers
    stage = reader.stage
    if not isinstance(stage.op, ComputeOp) or reader.reduced or stage._scan or request.is_custom(stage):
        return None
    if (stage in chunks.parts) != (product.stage in chunks.parts):
        return None
    if chunks.shares_loop(product.stage) or len(reader.reads[product]) != 1:
        return None
    indices = dict(zip(product.spatial, reader.reads[product][0].indices, strict=True))
    axes = {
        axis: index
        for axis in nonunit(product.spatial)
        if isinstance(index := indices[axis], Axis) and index.extent is axis.extent
    }
    own = nonunit(reader.spatial)
    if not len(axes) == len(own) == len(nonunit(product.spatial)) or set(axes.values()) != set(own):
        return None
    # A thread holds neighbours along the last axis, and stores them together.
    return Epilogue(reader, axes) if axes[nonunit(product.spatial)[-1]] is own[-1] else None
