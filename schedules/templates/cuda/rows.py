"""Run a group of stages row by row, so that each row is read from memory once.

The members share the loops over blocks and over the rows of a block. Inside those, each splits its
own loop along the row in the same way, so a thread meets the same elements in every pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import Axis
from tedsl.lang.tensor import Tensor
from tedsl.schedules.fusion.costs import is_constant, volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.machine import BLOCK_X, CLUSTER, THREAD_X, THREAD_Y, bind, split_into
from tedsl.schedules.templates.cuda.row_plan import RowShape, Source, plan_rows
from tedsl.schedules.templates.cuda.totals import Hosts, finish_sums, partial_stage
from tedsl.schedules.templates.loops import fused, order_first
from tedsl.schedules.templates.request import Request

_MOST_UNROLLED_STEPS = 8
_SHARED_ELEMENTS = 4096
"""Of all the members whose values pass between threads. Larger ones go through global memory."""

Marks = list[tuple[Axis, str]]
"""Loops, each with its thread tag or the name of the primitive that marks it."""


def schedule_rows(group: Group, request: Request, chunk: int = 0) -> Hosts:
    """If the group runs in chunks of ``chunk`` rows, a block's rows must divide that."""
    _Rows(group, request, chunk).apply()
    sums = [node for node in group.rows if group.reduces_across_rows(node)]
    return finish_sums(sums, request.schedule, may_be_long=True)


class _Rows:
    def __init__(self, group: Group, request: Request, chunk: int) -> None:
        self.group, self.request, self.schedule = group, request, request.schedule
        self.shape = RowShape(group)
        plan = plan_rows(self.shape, request)
        self.plan = plan._replace(rows=math.gcd(plan.rows, chunk))
        rows_first = plan.across or plan.threads == 1
        self.row_tag, self.element_tag = (THREAD_X, THREAD_Y) if rows_first else (THREAD_Y, THREAD_X)
        self.stages = {node: node.stage for node in group.rows}
        self.copies: dict[tuple[Node, Tensor], Tensor] = {}

    def apply(self) -> None:
        shape, plan = self.shape, self.plan
        exposed = [node for node in self.group.rows if not shape.is_private(node)]
        loops = [self._row_loops(node) for node in exposed][-1]
        held = []
        for source in shape.sources if plan.scope else ():
            readers = [self.stages[node] for node in source.readers]
            copy = self.schedule.cache_read(source.tensor, str(plan.scope), readers)
            self.copies |= {(node, source.tensor): copy for node in source.readers}
            held.append((self.schedule[copy], source))

        leader = self.stages[exposed[-1]]
        for loop, tag in zip(loops, (BLOCK_X, self.row_tag), strict=False):
            bind(leader, loop, tag)
        for node in exposed[:-1]:
            self.stages[node].compute_with(leader, loops[-1])
        for node in reversed(self.group.rows):
            if shape.is_private(node):
                order_first(node.stage, self.group.rows[node])
                node.stage.compute_at(leader, loops[-1])
                node.stage.set_scope(self._scope(node))
        for sweep in self._sweeps():
            self._sweep(sweep)
        for stage, source in held:
            stage.compute_at(leader, loops[-1])
            marks = self._split(stage, [stage.op.axis[k] for k in source.dimensions], source.tensor)
            _mark(stage, marks)
            self._prefetch(stage, source, marks)
        if self.request.choices.flag(f"{self.group.anchor.key}.stream", False):
            for node in exposed:
                if shape.spread[node] and not nonunit(node.reduced):
                    node.stage.stream()

    def _prefetch(self, copy: Stage, source: Source, marks: Marks) -> None:
        """Fetch a later block's row into L2, so that memory stays busy while this block computes."""
        others = [k for k in range(source.tensor.ndim) if k not in source.dimensions]
        threads = [loop for loop, mark in marks if mark == self.element_tag]
        name = f"{self.group.anchor.key}.prefetch"
        ahead = self.request.choices.pick(name, (0, 2, 4, 8), 0) * 2**20
        if ahead and others and threads:
            rows = -(-ahead // (self.shape.length * byte_size(source.tensor.dtype)))
            copy.prefetch(source.tensor, threads[0], rows, along=others[-1])

    def _row_loops(self, node: Node) -> tuple[Axis, ...]:
        """Give a stored member the shared loops. A sum over the rows leaves one partial result for each."""
        stage, rows = node.stage, self.group.rows[node]
        order_first(stage, rows)
        row = fused(stage, rows)
        if self.group.reduces_across_rows(node):
            stage = self.stages[node] = partial_stage(self.schedule, stage, row)
            row = stage.op.axis[-1]
            order_first(stage, [row])
        return stage.split(row, self.plan.rows) if self.plan.rows > 1 else (row,)

    def _scope(self, node: Node) -> str:
        shape = self.shape
        if node not in shape.kept or self.plan.threads == 1:
            return "local"
        if self.plan.scope:
            return self.plan.scope
        elements = sum(volume(shape.spread[each]) for each in shape.kept)
        fits = is_constant(axis for each in shape.kept for axis in self.group.inner(each))
        return "shared" if fits and elements <= _SHARED_ELEMENTS and self.plan.rows == 1 else "global"

    def _sweeps(self) -> list[list[Node]]:
        """Gather the members that can share one loop along the row: none of them needs another."""
        passes = self.group.passes()
        sweeps: dict[object, list[Node]] = {}
        for node, axes in self.shape.spread.items():
            needed = not nonunit(node.reduced) and any(each in self.group.rows for each in node.readers)
            joins = self.shape.regular and not needed
            kind = passes[node], self.shape.is_private(node)
            if axes:
                sweeps.setdefault(kind if joins else node, []).append(node)
        return list(sweeps.values())

    def _sweep(self, members: Sequence[Node]) -> None:
        for node in members:
            stage, streams = self.stages[node], self.shape.streams[node]
            # Loops of one iteration go last, so that the members have the same loops up to there.
            units = [leaf for leaf in stage.leaf_iter_vars[self._shared_depth(node) :] if not nonunit([leaf])]
            tensor = self.copies.get((node, streams[0].tensor), streams[0].tensor) if streams else None
            marks = self._split(stage, self.shape.spread[node], tensor, units)
        _mark(stage, marks)
        for node in members[:-1]:
            self.stages[node].compute_with(stage, stage.leaf_iter_vars[-1 - len(units)])

    def _shared_depth(self, node: Node) -> int:
        return len(self.group.rows[node]) if self.shape.is_private(node) else 1 + (self.plan.rows > 1)

    def _split(
        self, stage: Stage, axes: Sequence[Axis], aligned_to: Tensor | None, last: Sequence[Axis] = ()
    ) -> Marks:
        """Cut the loop along a row into steps, blocks, threads and lanes, and return how to mark them."""
        plan = self.plan
        # Whatever a member sums for each of its own elements, one thread sums alone.
        later = {*axes, *last, *(stage.op.reduce_axis if axes[0].kind == "spatial" else ())}
        order_first(stage, [*(leaf for leaf in stage.leaf_iter_vars if leaf not in later), *axes])
        loop = fused(stage, axes)
        if plan.aligned:
            loop = stage.align(loop, plan.lanes, aligned_to)
        levels = {CLUSTER: plan.blocks, self.element_tag: plan.threads, "vectorize": plan.lanes}
        levels = {mark: extent for mark, extent in levels.items() if extent > 1}
        loop, *inner = split_into(stage, loop, list(levels.values()))
        marks = list(zip(inner, levels, strict=True))
        few = is_constant([loop]) and volume([loop]) <= _MOST_UNROLLED_STEPS
        return [*marks, (loop, "unroll")] if plan.scope == "local" or few else marks


def _mark(stage: Stage, marks: Marks) -> None:
    for loop, mark in marks:
        if mark == "vectorize":
            stage.vectorize(loop)
        elif mark == "unroll":
            stage.unroll(loop)
        else:
            bind(stage, loop, mark)
