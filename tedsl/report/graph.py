"""The dataflow graph of a schedule, with the groups of stages that share one loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tedsl.errors import Location
from tedsl.ir.stmt import Allocate, Function, statements
from tedsl.lang.tensor import LoopOp, Tensor, formula
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.stage import Stage
from tedsl.text import columns, printable


class Node(NamedTuple):
    number: int
    """The stage's, as an ``Origin`` gives it."""
    name: str
    stage: str
    """The identifier for which ``s[stage]`` is this node."""
    type: str
    tag: str
    role: Literal["input", "output", "stored", "inlined"]
    group: int | None
    """Which loop nest or launch computes it, from 1."""
    inputs: tuple[int, ...]
    within: tuple[int, ...]
    """For an inlined stage, the stored ones that evaluate its formula."""
    formula: str
    location: Location | None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if key != "location"}


def graph_nodes(schedule: Schedule, args: Sequence[Any], loops: Function) -> list[Node]:
    """Return a node for each stage, producers first."""
    stages, groups = schedule.stages, _groups(loops)
    outputs = {schedule[each] for each in args if isinstance(each, Tensor) and isinstance(each.op, LoopOp)}
    within: dict[Stage, dict[int, None]] = {}
    for stage in reversed(stages):
        if stage._inlined:
            hosts = (within.get(each, (each._number,)) for each in schedule._readers(stage))
            within[stage] = dict.fromkeys(number for each in hosts for number in each)
        # An inlined stage is shown with its first reader.
        readers = [groups[each._number] for each in schedule._readers(stage) if each._number in groups]
        if stage._inlined and readers:
            groups[stage._number] = min(readers)
    return [
        Node(
            stage._number,
            stage.origin_op.name,
            stage.name,
            f"{'/'.join(dict.fromkeys(stage.op.dtypes))}[{', '.join(map(str, stage.output().shape))}]",
            stage.op.tag,
            _role(stage, stage in outputs),
            groups.get(stage._number),
            tuple(dict.fromkeys(schedule._stages[each.op]._number for each in stage.op.input_tensors)),
            tuple(within.get(stage, ())),
            formula(stage.op),
            stage.origin_op.location,
        )
        for stage in stages
    ]


def _role(stage: Stage, is_output: bool) -> Literal["input", "output", "stored", "inlined"]:
    if not isinstance(stage.op, LoopOp):
        return "stored" if stage._scan else "input"
    return "output" if is_output else "inlined" if stage._inlined else "stored"


def _groups(loops: Function) -> dict[int, int]:
    """Number the outermost statements, as one where they compute the same stage."""
    groups: dict[int, int] = {}
    for top in loops.body:
        inside = (each for each in statements((top,)) if not isinstance(each, Allocate))
        numbers = [origin.stage for each in inside if (origin := getattr(each, "origin", None))]
        known = [groups[number] for number in numbers if number in groups]
        continues = bool(numbers) and len(known) == len(numbers)
        groups |= dict.fromkeys(numbers, max(known) if continues else max(groups.values(), default=0) + 1)
    ranks = {group: rank for rank, group in enumerate(sorted(set(groups.values())), 1)}
    return {number: ranks[group] for number, group in groups.items()}


def graph_rows(nodes: Sequence[Node]) -> list[tuple[str, ...]]:
    """Return a heading and a row for each node, in the order in which the groups run."""
    names = {node.number: node.stage for node in nodes}
    rows = [
        (
            str(node.group or ""),
            node.stage,
            printable(node.type),
            printable(node.tag),
            node.role,
            ", ".join(names[each] for each in node.inputs),
        )
        for node in sorted(nodes, key=lambda node: node.group or 0)
    ]
    return [("group", "stage", "type", "tag", "kept as", "reads"), *rows]


def graph_text(nodes: Sequence[Node]) -> str:
    rows = graph_rows(nodes)
    return columns(rows, "<" * len(rows[0]))
