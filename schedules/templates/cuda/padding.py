"""Start each row of a product's intermediate matrices on a cache line."""

from __future__ import annotations

from collections.abc import Mapping

from tedsl.ir.dtypes import byte_size
from tedsl.schedules.fusion.costs import estimate, is_constant
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.legality import is_movable
from tedsl.schedules.precision import stored_dtype
from tedsl.schedules.templates.request import Request

_LINE_BYTES, _VECTOR_BYTES = 128, 16
_LEAST_PADDED_ROW = 256


def align_rows(results: Mapping[Node, Node], request: Request) -> None:
    """``results`` maps each product to the stage that stores it.

    Matrix units are fed 16 aligned bytes at a time, so rows of odd length make them several times slower.
    """
    for node in dict.fromkeys(
        each for product, result in results.items() for each in (result, *product.reads)
    ):
        axes, stage = node.spatial, node.stage
        if len(axes) < 2 or node.is_output or not is_movable(stage) or request.is_custom(stage):
            continue
        size, length = byte_size(stored_dtype(request.schedule, stage.output())), estimate(axes[-1].extent)
        if not is_constant(axes[-1:]) or (length * size % _VECTOR_BYTES and length >= _LEAST_PADDED_ROW):
            stage.storage_align(axes[-2], _LINE_BYTES // min(size, 2), 0)
