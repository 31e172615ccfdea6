"""What a kernel stores and why, what it computes again, and how much memory that takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.codegen.cuda.workspace import place_in_outputs, workspace_slots
from tedsl.codegen.llvm.workspace import plan_frame
from tedsl.codegen.passes.share_storage import size_in_bytes
from tedsl.codegen.pipeline import FIRST_PASS
from tedsl.ir import fold
from tedsl.ir.expr import ONE, Const, Expr, Read
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Allocate, Body, Buffer, For, Function, LoopKind, statements
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion.costs import TRANSCENDENTAL, arithmetic_cost
from tedsl.schedules.fusion.flow import Node, flow_graph
from tedsl.schedules.fusion.sorts import sort_of
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.target import Target
from tedsl.text import columns, format_amount, printable

Bytes = int | str
"""A number, or a formula of the sizes if those are not known."""


class Stored(NamedTuple):
    stage: str
    shape: str
    """Of what is held at a time."""
    bytes: Bytes
    reason: str


class Plan(NamedTuple):
    stored: list[Stored]
    """The largest first. Single numbers are left out."""
    recomputed: dict[str, int]
    """How many times each costly stage is computed, if more than once."""
    workspace: Bytes
    """The most memory that a call needs beyond its inputs and outputs."""
    workspace_per_thread: Bytes
    """What each CPU thread needs on top of that."""

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"stored": [each._asdict() for each in self.stored]}

    def __repr__(self) -> str:
        rows = [(each.stage, each.shape, _text(each.bytes), each.reason) for each in self.stored]
        table = [tuple(map(printable, row)) for row in (("stored", "holds", "size", "why"), *rows)]
        again = ", ".join(f"{name} ({count} times)" for name, count in self.recomputed.items())
        private = f", and {_text(self.workspace_per_thread)} a thread" if self.workspace_per_thread else ""
        lines = (
            columns(table, "<<><") if rows else "stored: nothing",
            f"computed again: {again or 'nothing'}",
            f"peak workspace: {printable(_text(self.workspace) + private)}",
        )
        return "\n".join(lines)


def _text(size: Bytes) -> str:
    return format_amount(size, "B") if isinstance(size, int) else f"{size} B"


def plan_of(
    schedule: Schedule, passes: Mapping[str, Function], target: Target, sizes: Mapping[Expr, int]
) -> Plan:
    """``passes`` has the loop IR after each pass, and ``sizes`` the symbolic sizes that are known."""
    values = {size: fold.index(value) for size, value in sizes.items()}
    values |= {count: substitute(count.axis.extent, values) for count, _ in passes[FIRST_PASS].counts}

    def known(size: Expr) -> Bytes:
        size = simplify(substitute(size, values))
        return max(size.value, 0) if isinstance(size, Const) else str(size)

    nodes = {node.stage._number: node for node in flow_graph(schedule)}
    stored = []
    for each in (each for each in statements(passes[FIRST_PASS].body) if isinstance(each, Allocate)):
        buffer, first = each.buffer, nodes.get(each.origin.stage) if each.origin else None
        # A scan's or a scatter's memory is allocated by the stage of its first values.
        writers = (first, *(x for x in first.readers if not x.reads[first])) if first else ()
        node = next((x for x in writers[::-1] if buffer.name in {y.name for y in x.stage.op.outputs}), None)
        if node and fold.product(buffer.shape) is not ONE:
            shape = f"{buffer.dtype}[{', '.join(str(known(extent)) for extent in buffer.shape)}]"
            stored.append(Stored(node.stage.name, shape, known(size_in_bytes(buffer)), _reason(node)))
    stored.sort(key=lambda each: (isinstance(each.bytes, int), isinstance(each.bytes, int) and -each.bytes))
    shared, private = _workspace(list(passes.values())[-1], target)
    return Plan(stored, dict(_recomputed(schedule)), known(shared), known(private))


def _reason(node: Node) -> str:
    stage = node.stage
    op, schedule = stage.op, stage._schedule
    readers = " and ".join(each.stage.name for each in node.readers[:2]) + " and more" * (
        len(node.readers) > 2
    )
    source = schedule[op.reads[0].tensor] if _is_copy(stage) else None
    sort = sort_of(stage)
    if sort and (sort._at or stage not in schedule._reasons):
        what = "the order that a sort finds" if sort is stage else f"the keys of the sort {sort.name}"
        return what + ", one piece at a time" * (sort._at is not None)
    if reason := schedule._reasons.get(stage) or (source and schedule._reasons.get(source)):
        return reason
    if not isinstance(op, ComputeOp):
        return "it is built up in place"
    if node.is_output:
        return "it is kept in float32 until it is complete"
    place = stage._with.stage._at if stage._with and not stage._at else stage._at
    if place is not None:
        what = "a packed piece" if stage._scope in ("local", "shared") and source else "one piece at a time"
        return f"{what}, for {readers}"
    if source is not None and (source._at or source._with) and source._scope != "local":
        return f"{source.name} is computed in chunks, and {readers} will need all of it"
    if stage._scope == "global" and op.reduction is None:
        return f"a copy that is laid out for {readers}"
    if op.reduction is not None:
        return f"a reduction, which is complete before {readers} can read it"
    if len(node.readers) > 1:
        return f"{readers} read it, and computing it for each would cost more"
    return f"{readers} reads each element many times" if readers else "nothing reads it"


def _is_copy(stage: Stage) -> bool:
    return isinstance(stage.op, ComputeOp) and isinstance(stage.op.body[0], Read)


def _recomputed(schedule: Schedule) -> Iterator[tuple[str, int]]:
    """Count the copies of each costly stage, and the stages that each inlined copy is written into."""
    hosts: dict[Stage, set[Stage]] = {}
    places: dict[Stage, set[Stage]] = {}
    for stage in reversed(schedule.stages):
        readers = (hosts[each] for each in schedule._readers(stage) if each in hosts)
        hosts[stage] = set().union(*readers) if stage._inlined else {stage}
        places.setdefault(stage._copy_of or stage, set()).update(hosts[stage])
    for stage in schedule.stages:
        if len(places.get(stage, ())) > 1 and (
            stage.op.reduce_axis or arithmetic_cost(stage.op.expressions) >= TRANSCENDENTAL
        ):
            yield stage.name, len(places[stage])


def _workspace(function: Function, target: Target) -> tuple[Expr, Expr]:
    """Return the bytes for the call, and for each thread."""

    def largest(slots: Sequence[Sequence[Buffer]]) -> list[Expr]:
        return [simplify(functools.reduce(fold.maximum, map(size_in_bytes, slot))) for slot in slots]

    def frame(body: Body) -> Expr:
        return sum(largest(plan_frame(body).slots), fold.index(0))

    if target.kind == "cuda":
        sizes = largest(slots := workspace_slots(function.body))
        places = place_in_outputs(function, function.body, slots, sizes)
        own = (size for size, place in zip(sizes, places, strict=True) if place is None)
        return sum(own, fold.index(0)), fold.index(0)
    loops = (each for each in statements(function.body) if isinstance(each, For))
    private = (frame(loop.body) for loop in loops if loop.kind is LoopKind.PARALLEL)
    return frame(function.body), functools.reduce(fold.maximum, private, fold.index(0))
