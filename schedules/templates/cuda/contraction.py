"""Find the sums of products of two tensors, which tensor cores and libraries can take."""

from __future__ import annotations

from typing import NamedTuple

from tedsl.ir.expr import Axis, Has, Read
from tedsl.ir.simplify import simplify
from tedsl.schedules.fusion.flow import Node, contraction_operands
from tedsl.schedules.templates.cuda.tiles import tiled_axes


class Contraction(NamedTuple):
    """``row`` varies only in the first factor, ``column`` only in the second; ``depth`` is summed."""

    factors: tuple[Read, Read]
    row: Axis
    column: Axis
    depth: Axis


def find_contraction(node: Node) -> Contraction | None:
    """Return the axes to tile, if the result is large enough for a tile to pay."""
    factors = contraction_operands(node.stage)
    axes = factors and tiled_axes(node, *(each.free for each in factors))
    return Contraction(factors, *axes) if factors and axes else None


def is_one_box(read: Read, tiled: tuple[Axis, ...]) -> bool:
    """Whether one small box of the factor serves a step."""
    spans = [index for index in read.indices if not index.free.isdisjoint(tiled)]
    moved = [axis for index in spans for axis in index.free.intersection(tiled)]
    boxed = len(set(moved)) == len(moved) == len(spans) and all(
        simplify(index - axis).free.isdisjoint(tiled) for index, axis in zip(spans, moved, strict=True)
    )
    return boxed and not any(index.has & (Has.READ | Has.CHECKED) for index in read.indices)
