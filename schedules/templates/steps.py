"""Schedule one step of a scan as a graph of its own, and repeat that trace on the scan's stages.

The step's graph lacks the axes that the scan's loops fix. So the templates see the stages that a user
would have written without a loop, and need to know nothing of scans.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tedsl.errors import ScheduleError
from tedsl.ir import fold
from tedsl.ir.expr import ZERO, Axis, Expr, Range, Read
from tedsl.ir.walk import reads, rewrite_all
from tedsl.lang.declare import placeholder, var
from tedsl.lang.steps import axis_at, cell_dimensions
from tedsl.lang.tensor import ComputeOp, Extent, LoopOp, Operation, ScanOp, ScatterOp, Tensor
from tedsl.schedules.fusion.costs import arithmetic_cost, volume
from tedsl.schedules.inlining import expanded
from tedsl.schedules.legality import enclosing_scans
from tedsl.schedules.precision import UNROUNDED, exact_halves
from tedsl.schedules.schedule import Schedule, create_schedule
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.choices import Choices
from tedsl.schedules.templates.loops import order_first
from tedsl.schedules.templates.request import Request
from tedsl.schedules.trace import decode

Template: TypeAlias = Callable[[Request], Schedule]
_Option = TypeVar("_Option")

_FOR_WHOLE_OUTPUTS = ("stream", "store_in")
"""The step's outputs are rows of the scan's states, which the next step reads."""


class StepMismatch(Exception):
    """A step's trace does not fit the scan. Scheduling must start again, with ``knob`` off."""

    def __init__(self, knob: str) -> None:
        super().__init__(knob)
        self.knob = knob


def step_stages(scan: Stage) -> list[Stage]:
    """Return the stages with loops that run in the steps of ``scan``, at any depth, producers first."""
    inside = (stage for stage in scan._schedule.stages if scan in enclosing_scans(stage))
    return [stage for stage in inside if isinstance(stage.op, LoopOp) and not stage._inlined]


def element_cost(stage: Stage) -> int:
    values = expanded(stage)
    return arithmetic_cost(values) + len(reads(values)) + 1


def step_work(scan: Stage) -> int:
    """Return the instructions of one step of one recurrence."""
    stages = (each for each in step_stages(scan) if not isinstance(each.op, ScanOp))
    work = sum(volume((*each.op.axis, *each.op.reduce_axis)) * element_cost(each) for each in stages)
    return work // max(volume(scan.op.axis), 1)


def schedule_step(scan: Stage, tiles: Mapping[int, int], request: Request, template: Template) -> bool:
    """Apply ``template`` to a step that covers ``tiles`` of some batch dimensions, and all of the others.

    Return False, having done nothing, if the choices say so.
    """
    choices = _StepChoices(request.choices, f"scan{scan._number}")
    if not choices.flag("as_a_graph", True):
        return False
    step = _Step(scan, {scan.op.dimension: 1, **tiles})
    own = request._replace(
        schedule=step.start(), start=step.start, choices=choices, rewrites=frozenset(), donated=()
    )
    inlined = len(own.schedule.trace)
    scheduled = template(own)
    try:
        step.repeat(scheduled, inlined)
    except ScheduleError as error:
        raise StepMismatch(choices.full_name("as_a_graph")) from error
    return True


class _StepChoices(Choices):
    """The knobs of a step, among those of the whole graph."""

    def __init__(self, outer: Choices, prefix: str) -> None:
        super().__init__()
        self.outer, self.prefix = outer, prefix

    def full_name(self, name: str) -> str:
        name = f"{self.prefix}.{name}"
        return self.outer.full_name(name) if isinstance(self.outer, _StepChoices) else name

    def pick(self, name: str, options: Sequence[_Option], default: _Option) -> _Option:
        return self.outer.pick(f"{self.prefix}.{name}", options, default)


class _Step:
    """The graph of one step. A dimension with a tile of 1 is left out of its tensors."""

    def __init__(self, scan: Stage, tiles: Mapping[int, int]) -> None:
        self.whole = scan._schedule
        self._places = {dimension: cell_dimensions(scan.op, dimension) for dimension in tiles}
        self._tiles, self._exact = tiles, exact_halves(self.whole)
        self._fixed = {dimension: var(f"fixed{dimension}") for dimension, tile in tiles.items() if tile == 1}
        self._copies: dict[Tensor, Tensor] = {}
        self._dropped: dict[Stage, dict[Axis, Expr]] = {}
        """The loops that a stage has and its copy lacks, with the variable for each. They stay outermost."""
        members = self._places[scan.op.dimension]
        needed = set(members)
        for stage in reversed(self.whole.stages):
            if stage.origin_op in needed:
                inputs = (tensor.op for tensor in stage.op.input_tensors)
                needed.update(op for op in inputs if self.whole[op]._inlined)
        for stage in self.whole.stages:
            if stage.origin_op in needed and isinstance(stage.op, LoopOp):
                self._copies.update(zip(stage.origin_op.outputs, self._copy(stage).outputs, strict=True))
        self._outputs = [self._copies[each] for each in scan.op.update]
        self._schedule = create_schedule(self._outputs)
        originals = {copy: tensor for tensor, copy in self._copies.items()}
        self._firsts = [originals[op.output(0)] for op in self._schedule._stages]
        """By the number of a stage of the step, the tensor that its first output stands for."""

    def start(self) -> Schedule:
        """Return a schedule of the step, with the stages inlined that are so in the whole."""
        schedule = create_schedule(self._outputs)
        for first, stage in zip(self._firsts, schedule._stages.values(), strict=True):
            if self.whole[first]._inlined:
                stage.compute_inline()
        return schedule

    def _own_tiles(self, op: Operation) -> dict[int, int]:
        """Map the dimensions of ``op`` that the scan's loops cut to the scan's own."""
        return {places[op]: dimension for dimension, places in self._places.items() if op in places}

    def _kept(self, op: Operation, items: Sequence[Any]) -> tuple[Any, ...]:
        own = self._own_tiles(op)
        return tuple(item for k, item in enumerate(items) if own.get(k) not in self._fixed)

    def _shape(self, op: Operation, shape: Sequence[Extent]) -> tuple[Extent, ...]:
        own = self._own_tiles(op)
        return self._kept(op, [self._tiles[own[k]] if k in own else extent for k, extent in enumerate(shape)])

    def _tensor(self, tensor: Tensor) -> Tensor:
        """What the step does not compute is one of its inputs."""
        if tensor not in self._copies:
            op = placeholder(self._shape(tensor.op, tensor.shape), tensor.dtype, tensor.name).op
            self._copies[tensor] = op.revised(tag="" if tensor in self._exact else UNROUNDED).output(0)
        return self._copies[tensor]

    def _copy(self, stage: Stage) -> Operation:
        op, own = stage.op, self._own_tiles(stage.origin_op)
        shape = self._shape(stage.origin_op, op.shape)
        point: dict[Any, Expr] = {}
        for position, dimension in own.items():
            old = axis_at(op, position)
            tile = Axis(old.name, Range(ZERO, fold.index(self._tiles[dimension])))  # type: ignore[union-attr]
            point[old] = self._fixed.get(dimension, tile)
        self._dropped[stage] = {old: new for old, new in point.items() if not isinstance(new, Axis)}
        axes = tuple(new for axis in op.axis if isinstance(new := point.get(axis, axis), Axis))

        def reconnect(node: Expr) -> Expr | None:
            if not isinstance(node, Read):
                return None
            return Read(self._tensor(node.tensor), self._kept(node.tensor.op, node.indices))

        values = rewrite_all(op.expressions, reconnect, done=point)
        common = {"shape": shape, "axis": axes, "conditions": ()}
        if isinstance(op, ComputeOp):
            return op.revised(body=values, **common)
        if isinstance(op, ScatterOp):
            indices = self._kept(stage.origin_op, values[2:])
            return op.revised(
                base=self._tensor(op.base), where=values[0], value=values[1], indices=indices, **common
            )
        kept = self._kept(stage.origin_op, range(len(op.shape)))
        return op.revised(
            **{part: tuple(map(self._tensor, getattr(op, part))) for part in ("init", "update", "state")},
            cell=tuple(self._copies[each.output(0)].op for each in op.cell),
            dimension=kept.index(op.dimension),
            batch=tuple(kept.index(each) for each in op.batch if each in kept),
            **common,
        )

    def repeat(self, schedule: Schedule, start: int) -> None:
        """Apply the primitives of the step's ``schedule``, from ``start`` on, to the whole one."""
        self._schedule, steps = schedule, schedule.trace.steps
        for stage, dropped in self._dropped.items():
            if not stage._inlined:
                order_first(stage, list(dropped))
        copies = list(self._schedule._stages.values())
        results: list[list[Axis]] = [[] for _ in range(start)]
        for step in steps[start:]:
            primitive, count = step["primitive"], len(self.whole._stages)
            subject = self.whole if step["stage"] is None else self._decode(step["stage"], results)
            args = self._decode(step["args"], results)
            kwargs = {key: self._decode(value, results) for key, value in step["kwargs"].items()}
            results.append([])
            if primitive in _FOR_WHOLE_OUTPUTS:
                continue
            source = subject if isinstance(subject, Stage) else self.whole[args[0]]
            made = copies[len(self._firsts) : len(self._firsts) + 1]
            result = self._apply(primitive, subject, source, made, args, kwargs)
            returned = result if isinstance(result, tuple) else (result,)
            results[-1] = [each for each in returned if isinstance(each, Axis)]
            self._firsts += [op.output(0) for op in list(self.whole._stages)[count:]]

    def _decode(self, value: Any, results: Sequence[Sequence[Axis]]) -> Any:
        match value:
            case list():
                return [self._decode(each, results) for each in value]
            case {"stage": number, "output": position}:
                first = self._firsts[number]
                return first.op.output(first.value_index + position)
            case {"stage": number, "axis": position}:
                stage = self.whole[self._firsts[number]]
                return [axis for axis in stage.op.axis if axis not in self._dropped.get(stage, ())][position]
        return decode(value, [self.whole[each] for each in self._firsts], self._schedule, results)

    def _apply(
        self, primitive: str, subject: Any, source: Stage, made: Sequence[Stage], args: list[Any], kwargs: Any
    ) -> Any:
        """Call a primitive, with the axes that the step lacks put back into its arguments."""
        dropped = self._dropped.get(source)
        if not dropped:
            return getattr(subject, primitive)(*args, **kwargs)
        places = {dropped[axis]: k for k, axis in enumerate(source.op.axis) if axis in dropped}
        if primitive == "reorder_storage":
            args = [*dropped, *args]
        elif primitive == "rfactor":
            others = [k for k in range(len(source.op.axis) + 1) if k not in places.values()]
            place = others[(*args[2:], kwargs.pop("factor_axis", 0))[0]]
            args, places = [*args[:2], place], {fixed: k + (k >= place) for fixed, k in places.items()}
        elif primitive == "pack":
            needed = self._variables_of(made[0].origin_op)
            used = [axis for axis, fixed in dropped.items() if fixed in needed]
            args, places = (
                [args[0], [*used, *args[1]], *args[2:]],
                {dropped[a]: k for k, a in enumerate(used)},
            )
        count = len(self.whole._stages)
        result = getattr(subject, primitive)(*args, **kwargs)
        for stage in list(self.whole._stages.values())[count:]:
            order = (fixed for fixed in self._fixed.values() if fixed in places)
            self._dropped[stage] = {stage.op.axis[places[fixed]]: fixed for fixed in order}
            order_first(stage, list(self._dropped[stage]))
        if primitive == "fuse" and not args:
            order_first(source, list(dropped))
        return result

    def _variables_of(self, copy: Operation) -> set[Expr]:
        """Return the variables on which a stage of the step depends, by its formula or by what it reads."""
        found: set[Expr] = {variable for value in copy.expressions for variable in value.free}
        for tensor in copy.input_tensors:
            source = self.whole[self._firsts[self._schedule[tensor]._number]]
            found.update(self._dropped.get(source, {}).values())
        return found
