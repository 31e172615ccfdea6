"""A schedule: a stage for each operation of a graph, and the trace of what was done to them."""

from __future__ import annotations

import json
import keyword
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.errors import ScheduleError, located
from tedsl.files import save
from tedsl.ir import fold
from tedsl.ir.expr import Axis, Count, Role, Var
from tedsl.ir.names import Names
from tedsl.lang.graph import as_operations, topological_order
from tedsl.lang.tensor import LoopOp, Operation, ScanOp, Tensor
from tedsl.schedules import packing, restructure, trace_format
from tedsl.schedules.legality import enclosing_scans
from tedsl.schedules.stage import Stage
from tedsl.schedules.trace import Recorder, apply_steps, recorded


class Schedule:
    """How to compute some outputs. ``s[tensor]``, ``s[op]`` and ``s[name]`` give a stage."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._schedule = self
        self._replacements: dict[Tensor, Tensor] = {}
        """What ``rewrite`` made of each tensor that was asked for."""
        self._given = tuple(outputs)
        self._reasons: dict[Stage, str] = {}
        """Why the planner stores a large tensor whole."""
        self._start(outputs)
        self._recorder = Recorder(self)

    def _start(self, outputs: Sequence[Operation]) -> None:
        self.outputs = tuple(dict.fromkeys(outputs))
        self._outputs = frozenset(outputs)
        self._stages: dict[Operation, Stage] = {}
        self._named: dict[str, Stage] = {}
        self._names = Names((*keyword.kwlist, "s", "te", "outputs"))
        self._reading: dict[Operation, dict[Stage, None]] = {}
        self._producers: dict[Operation, tuple[Tensor, ...]] = {}
        """What each stage reads or once read. A producer stays when a primitive folds its last read away,
        since it may be an argument of the kernel, or hold other stages in its loops."""
        for op in topological_order(outputs):
            stage = self._add(op)
            if isinstance(op, ScanOp):
                self._enclose(stage, op)
        for stage in self._stages.values():
            scan = stage._scan
            if scan and (
                self._is_output(stage)
                or any(scan not in (r, *enclosing_scans(r)) for r in self._readers(stage))
            ):
                message = f"{stage.name!r} exists only within a step of {scan.name!r}; use the scan's result"
                raise ScheduleError(located(message))

    def _enclose(self, scan: Stage, op: ScanOp) -> None:
        for member in (*(state.op for state in op.state), *op.cell):
            stage = self._stages.get(member) or self._add(member)
            if stage._scan:
                raise ScheduleError(located(f"{stage.name!r} belongs to two scans; give each its own state"))
            stage._scan = scan

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every stage, inputs too, producers first."""
        order = topological_order(self.outputs, self._producers.__getitem__)
        return tuple(self._stages[op] for op in order)

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The symbolic sizes, in an order that the graph's structure fixes."""
        found: dict[Var, None] = {}
        for op in topological_order(self._given):
            reduced = op.reduce_axis if isinstance(op, LoopOp) else ()
            for extent in (*map(fold.index, op.shape), *(axis.extent for axis in reduced)):
                found |= dict.fromkeys(sorted(extent.free, key=lambda variable: variable.serial))
        return tuple(variable for variable in found if variable.role is Role.SIZE)

    @property
    def _counts(self) -> tuple[Count, ...]:
        """The sizes that a rewrite has left to the data."""
        extents = (extent for stage in self.stages for extent in stage.op.shape)
        return tuple(dict.fromkeys(each for each in extents if isinstance(each, Count)))

    @property
    def trace(self) -> Trace:
        """The primitives applied so far: it prints as Python, saves as JSON, and replays."""
        return Trace(self._recorder.stages, tuple(self._recorder.steps))

    def __getitem__(self, key: Tensor | Operation | str) -> Stage:
        if isinstance(key, Operation):
            key = key.output(0)
        found = None
        if isinstance(key, Tensor):
            found = self._stages.get(self._replacements.get(key, key).op)
        elif isinstance(key, str):
            found = self._named.get(key)
        if found is None:
            raise no_such_stage(key, self._given, bool(self._replacements))
        return found

    def __repr__(self) -> str:
        return "\n".join(["Schedule(", *(f"    {s}," for s in self.stages if isinstance(s.op, LoopOp)), ")"])

    def _repr_html_(self) -> str:
        from tedsl.ir.notebook import view

        described = {stage.name: stage._described() for stage in self.stages if isinstance(stage.op, LoopOp)}
        rows = [(name, loops, place or "root") for name, (loops, place) in described.items()]
        return view("Schedule", [("stage", "loops", "place"), *rows], {"as Python": str(self.trace)})

    @recorded
    def cache_read(self, tensor: Tensor, scope: str, readers: Any, read: int | None = None) -> Tensor:
        """Return a copy of ``tensor``, in ``scope``, which ``readers`` now read in its place.

        With ``read``, it serves only that one of each reader's different reads of it, counted from 0.
        """
        stages = [each if isinstance(each, Stage) else self[each] for each in _listed(readers)]
        return restructure.cache_read(
            self[tensor], self._tensor(tensor), scope, [self[s.origin_op] for s in stages], read
        )

    @recorded
    def pack(self, tensor: Tensor, axes: Any, scope: str = "local", read: int | None = None) -> Any:
        """Return a tensor that holds the part of ``tensor``'s formula that depends on just ``axes``.

        Several such parts give a tuple. With ``read``, it holds only that one of the formula's different
        reads, counted from 0.
        """
        packed = packing.pack(self[tensor], axes, scope, read)
        return packed if len(packed) > 1 else packed[0]

    @recorded
    def cache_write(self, tensor: Any, scope: str) -> Any:
        """Return a new tensor in ``scope`` that has the formula; ``tensor`` becomes a copy of it.

        For an operation with several outputs, or a list of them, return a tuple.
        """
        stages = {self[each] for each in _listed(tensor)}
        if len(stages) != 1:
            raise ScheduleError(located("cache_write takes one tensor, or the outputs of one compute"))
        caches = restructure.cache_write(stages.pop(), scope)
        return caches if len(caches) > 1 or isinstance(tensor, list | tuple) else caches[0]

    @recorded
    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0) -> Any:
        """Return partial results, one for each iteration of ``axis``; ``tensor`` now reduces those.

        ``factor_axis`` is the place of the new axis. A tuple reduction gives a tuple.
        """
        partials = restructure.rfactor(self[tensor], axis, factor_axis)
        return partials if len(partials) > 1 else partials[0]

    @recorded
    def rematerialize(self, tensor: Tensor, readers: Any) -> Any:
        """Return a tensor that is computed again from the same formula, which ``readers`` now read.

        The two can be placed apart, so that neither has to be kept. Several outputs give a tuple.
        """
        stages = [each if isinstance(each, Stage) else self[each] for each in _listed(readers)]
        copies = restructure.rematerialize(self[tensor], [self[each.origin_op] for each in stages])
        return copies if len(copies) > 1 else copies[0]

    @recorded
    def rewrite(self, name: str) -> bool:
        """Apply an algebraic rewrite to the whole graph, and return whether it changed anything.

        Rewrites come before all other primitives. Outputs keep their identity; other stages may be replaced.
        """
        from tedsl.rewrite import REWRITES

        if not isinstance(name, str) or name not in REWRITES:
            raise ScheduleError(located(f"unknown rewrite {name!r}; use one of {', '.join(REWRITES)}"))
        if any(step["primitive"] != "rewrite" for step in self._recorder.steps):
            raise ScheduleError(
                located(f"rewrite({name!r}) replaces stages, so it must come before other primitives")
            )
        given = [tensor for op in self._given for tensor in op.outputs]
        before = [self._replacements.get(tensor, tensor) for tensor in given]
        after = list(REWRITES[name](before))
        if all(new is old for new, old in zip(after, before, strict=True)):
            return False
        self._start([tensor.op for tensor in after])
        self._replacements = dict(zip(given, after, strict=True))
        return True

    def _tensor(self, tensor: Any) -> Tensor:
        """Return the tensor of this schedule that a user's stands for."""
        if not isinstance(tensor, Tensor):
            raise ScheduleError(located(f"expected a tensor, not {tensor!r}"))
        self[tensor]
        return self._replacements.get(tensor, tensor)

    def _add(self, op: Operation) -> Stage:
        stage = Stage(self, op, len(self._stages), self._names.fresh(op.name))
        self._stages[op] = self._named[stage.name] = stage
        self._reading[op] = {}
        self._producers[op] = tuple(op.input_tensors)
        for tensor in op.input_tensors:
            self._reading[tensor.op][stage] = None
        return stage

    def _redefine(self, stage: Stage, op: Operation) -> None:
        for tensor in stage.op.input_tensors:
            self._reading[tensor.op].pop(stage, None)
        stage.op = op
        key = stage.origin_op
        self._producers[key] = tuple(dict.fromkeys((*op.input_tensors, *self._producers[key])))
        for tensor in op.input_tensors:
            self._reading[tensor.op][stage] = None

    def _readers(self, stage: Stage) -> list[Stage]:
        return list(self._reading[stage.origin_op])

    def _is_output(self, stage: Stage) -> bool:
        return stage.origin_op in self._outputs


@dataclass(frozen=True)
class Trace:
    """The primitives applied to a schedule, in order. ``str`` gives Python that applies them again."""

    stages: int
    """How many stages the computation began with: a first guard against replaying on another."""
    steps: tuple[dict[str, Any], ...]

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        return trace_format.as_python(self.steps)

    __repr__ = __str__

    def to_json(self) -> str:
        head = {"format": trace_format.FORMAT, "version": trace_format.VERSION, "stages": self.stages}
        steps = ",\n".join("  " + json.dumps(step) for step in self.steps)
        return f'{json.dumps(head)[:-1]}, "steps": [\n{steps}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> Trace:
        return cls(*trace_format.parse(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        save(path, self.to_json().encode("ascii"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        with open(path, "rb") as file:
            return cls.from_json(file.read(trace_format.MOST_BYTES + 1))

    def replay(self, outputs: Any) -> Schedule:
        """Return a new schedule of ``outputs`` with every step applied, and checked, again."""
        schedule = create_schedule(outputs)
        if len(schedule._stages) != self.stages:
            raise ScheduleError(
                located(
                    f"this trace is of a computation with {self.stages} stages, but these outputs have "
                    f"{len(schedule._stages)}; replay it on the outputs that it was made for"
                )
            )
        apply_steps(self.steps, schedule)
        return schedule


def no_such_stage(key: Any, outputs: Sequence[Operation], rewritten: bool) -> ScheduleError:
    cause = "a rewrite replaced it, or " if rewritten else ""
    return ScheduleError(
        located(
            f"this schedule has no stage for {getattr(key, 'name', key)!r}: {cause}its outputs "
            f"({', '.join(op.name for op in outputs)}) do not depend on it. List it among them"
        )
    )


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def create_schedule(ops: Any) -> Schedule:
    """Return a schedule of these operations or tensors, with each stage computed whole in serial loops."""
    outputs = as_operations(ops)
    if not outputs:
        raise ScheduleError(located("a schedule needs at least one output"))
    return Schedule(outputs)
