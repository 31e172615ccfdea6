"""A search space: a way from choices to schedules, be it a built-in template or a user's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tedsl._version import VERSION
from tedsl.driver.program import Program
from tedsl.ir.expr import Var
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.tensor import Operation, Tensor
from tedsl.runtime.cache import make_key
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule, Trace
    from tedsl.schedules.templates.choices import Choices


class Plan(NamedTuple):
    """All that it takes to make a kernel, as data."""

    outputs: tuple[Operation, ...]
    trace: Trace
    args: list[Tensor | Var]
    overwrites: dict[Tensor, Tensor]

    @classmethod
    def of(cls, schedule: Schedule, args: list[Tensor | Var], overwrites: dict[Tensor, Tensor]) -> Plan:
        return cls(schedule._given, schedule.trace, args, overwrites)

    @property
    def digest(self) -> str:
        """Equal for plans that give the same code, whatever their names."""
        graph = fingerprint(self.outputs, self.args, names=False)
        return make_key(VERSION, graph, ascii(_without_names(list(self.trace.steps))))

    def schedule(self) -> Schedule:
        return self.trace.replay(list(self.outputs))


class Space(NamedTuple):
    name: str
    shapes: str
    target: Target
    computation: str
    """What its records are filed under."""
    plans: Callable[[Choices], list[Plan]]
    """Runs the template. The kernel is that of the first plan that can be lowered."""
    build: Callable[[Mapping[str, Any]], Kernel]


def program_space(program: Program) -> Space:
    """Return the choices that the built-in templates leave open for ``program``."""

    def plans(choices: Choices) -> list[Plan]:
        overwrites = program._overwrites()
        found = [Plan.of(program._schedule(choices, overwrites), program.args, overwrites)]
        if overwrites:  # As in Program.build, a donation that cannot be used is declined.
            declined = dataclasses.replace(program, donated=()).schedule(choices.values)
            found.append(Plan.of(declined, program.args, {}))
        return found

    shapes = shapes_of(program.inputs)
    return Space(program.name, shapes, program.target, program.computation, plans, program.build)


def shapes_of(inputs: Sequence[Tensor | Var]) -> str:
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    return " ".join(f"{each.dtype}[{','.join(map(str, each.shape))}]" for each in tensors)


def _without_names(value: Any) -> Any:
    """Drop the names of stages and of new axes. A primitive's keyword ``name`` is no such thing."""
    if isinstance(value, dict):
        labels = ("name", "results") if "stage" in value else ()
        return {key: _without_names(each) for key, each in value.items() if key not in labels}
    return [_without_names(each) for each in value] if isinstance(value, list) else value
