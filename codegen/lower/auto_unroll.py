"""Unroll the short loops that a ``pragma`` covers, by TVM's rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tedsl.codegen.lower.ordering import Unit
from tedsl.codegen.lower.placement import Loop, Nests
from tedsl.ir.expr import Const
from tedsl.ir.stmt import LoopKind
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.loop_annotations import MOST_UNROLLED, PRAGMAS


class _Size(NamedTuple):
    """Of code that has no loop left: its statements, and the depth and the copies of its unrolled loops."""

    steps: int
    depth: int
    copies: int


def unroll_short_loops(nests: Nests, order: Sequence[Unit]) -> None:
    """Mark a serial loop as unrolled, if it holds no loop that stays and makes few statements.

    Needs the loops' extents. A bound or a vector loop counts as its body. A pipelined loop stays.
    """
    asked: dict[Loop, dict[str, int]] = {}
    for nest in nests.values():
        for position, name, value in nest.stage.pragmas:
            asked.setdefault(nest.loops[position], {})[name] = value
    if not asked:
        return
    pipelined = {nest.outer[-1] for nest in nests.values() if nest.outer and nest.stage.buffers > 1}

    def visit(units: Sequence[Unit], settings: Mapping[str, int], room: int) -> _Size | None:
        sizes = [one(unit, settings, room) for unit in units]
        known = [size for size in sizes if size]
        if len(known) < len(sizes):
            return None
        steps, depths, copies = zip(*known, strict=True)
        return _Size(sum(steps), max(depths), max(copies))

    def one(unit: Unit, settings: Mapping[str, int], room: int) -> _Size | None:
        loop = unit.key
        if not isinstance(loop, Loop) or any(loop is each.tensorized_loop for each in unit.members):
            return _Size(1, 0, 1)
        settings = {**settings, **asked.get(loop, {})}
        extent = max(loop.extent.value, 1) if isinstance(loop.extent, Const) else None
        by_hand = loop.kind is LoopKind.UNROLLED and extent
        inner = visit(unit.body, settings, room // (by_hand or 1))
        if loop.kind in (LoopKind.THREAD, LoopKind.VECTOR) or (extent == 1 and not loop.on_host):
            return inner
        if inner is None or extent is None:
            return None
        size = _Size(inner.steps * extent, inner.depth + 1, inner.copies * extent)
        short = size.steps <= settings["auto_unroll_max_step"] or extent <= settings["auto_unroll_max_extent"]
        fits = inner.depth <= settings["auto_unroll_max_depth"] and size.copies <= room
        plain = all(isinstance(each.stage.op, ComputeOp) for each in unit.members)
        if (
            loop.kind is LoopKind.SERIAL
            and short
            and fits
            and plain
            and not loop.on_host
            and loop not in pipelined
        ):
            loop.kind = LoopKind.UNROLLED
        return size if loop.kind is LoopKind.UNROLLED else None

    for unit in order:
        one(unit, PRAGMAS, MOST_UNROLLED)
