"""A traced function, and the steps from it to a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tedsl.driver.kernels import cached_kernel, compile_function
from tedsl.driver.scheduling import computation_key, or_default, recorded_choices
from tedsl.driver.tracing import Graph
from tedsl.errors import ScheduleError, VerificationError
from tedsl.ir.expr import Var
from tedsl.lang import tag
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import Tensor, same_shape
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.codegen.verify import Finding
    from tedsl.ir.stmt import Function
    from tedsl.schedules.schedule import Schedule
    from tedsl.schedules.templates.choices import Choices

_Result = TypeVar("_Result")
_BUILT_IN_TAGS = {"", *(getattr(tag, name) for name in tag.__all__)}


@dataclass(frozen=True, eq=False)
class Program:
    """What ``jit`` traced for some arguments.

    Each step takes the template's ``choices``; ``None`` means the recorded or the default ones.
    """

    name: str
    inputs: tuple[Tensor | Var, ...]
    outputs: tuple[Tensor, ...]
    target: Target
    donated: tuple[Tensor, ...] = ()
    rewrites: Any = True
    memory_budget: int | None = None

    @property
    def args(self) -> list[Tensor | Var]:
        """The argument list for ``lower``, ``verify`` and ``build``."""
        return [*self.inputs, *self.outputs]

    @property
    def computation(self) -> str:
        """What its tuning records are filed under."""
        return computation_key(self.outputs, self.rewrites, self.donated, self.memory_budget)

    def recorded_choices(self) -> Mapping[str, Any] | None:
        return recorded_choices(lambda: self.computation, self.target)

    def schedule(self, choices: Mapping[str, Any] | None = None) -> Schedule:
        return self._with(choices, lambda chosen: self._schedule(chosen, self._overwrites()))

    def lower(
        self, choices: Mapping[str, Any] | None = None, observe: Callable[[str, Function], None] | None = None
    ) -> Function:
        """Return the loop IR. ``observe`` is called with the name and the result of each pass."""
        from tedsl.codegen.pipeline import lower

        return self._with(
            choices, lambda chosen: self._lower(chosen, functools.partial(lower, observe=observe))
        )

    def verify(self, choices: Mapping[str, Any] | None = None) -> list[Finding]:
        """Return the reasons for which ``build`` would refuse."""
        from tedsl.driver.verification import findings_of

        return self._with(choices, lambda chosen: self._lower(chosen, findings_of))

    def build(self, choices: Mapping[str, Any] | None = None) -> Kernel:
        """Return the kernel, from the disk cache if it is there: the compiler is then not even imported."""
        return self._with(choices, self._build)

    def _build(self, chosen: Mapping[str, Any]) -> Kernel:
        donated = [position for position, each in enumerate(self.inputs) if each in set(self.donated)]
        hints = [each.hint for each in Graph(self.inputs, ()).sizes]
        options = ascii([sorted(chosen.items()), self.rewrites, self.memory_budget, donated, hints])
        key = ["jit", self.name, fingerprint(self.outputs, self.args), options]
        if not {op.tag for op in topological_order(each.op for each in self.outputs)} <= _BUILT_IN_TAGS:
            # A user's template may schedule this tag, and only the schedule shows what it does.
            key.append(self.schedule(chosen).trace.to_json())

        def make() -> Artifact:
            from tedsl.driver.verification import lower_verified

            return compile_function(self._lower(chosen, lower_verified), self.target)

        return cached_kernel(key, self.target, make)

    def _with(
        self, choices: Mapping[str, Any] | None, step: Callable[[Mapping[str, Any]], _Result]
    ) -> _Result:
        return or_default(self.recorded_choices(), step) if choices is None else step(choices)

    def _overwrites(self) -> dict[Tensor, Tensor]:
        """Pair each donated input with the first output that fits in it."""
        pairs: dict[Tensor, Tensor] = {}
        for source in self.donated:
            for output in self.outputs:
                if (
                    output not in pairs
                    and output.dtype == source.dtype
                    and same_shape(output.shape, source.shape)
                ):
                    pairs[output] = source
                    break
        return pairs

    def _schedule(self, choices: Mapping[str, Any] | Choices, overwrites: dict[Tensor, Tensor]) -> Schedule:
        from tedsl.schedules.templates import apply_template

        donated = tuple(overwrites.values())
        return apply_template(
            list(self.outputs),
            self.target,
            choices=choices,
            rewrites=self.rewrites,
            donated=donated,
            memory_budget=self.memory_budget,
        )

    def _lower(self, choices: Mapping[str, Any], lower: Callable[..., _Result]) -> _Result:
        def attempt(overwrites: dict[Tensor, Tensor]) -> _Result:
            schedule = self._schedule(choices, overwrites)
            return lower(schedule, self.args, self.target, name=self.name, overwrites=overwrites)

        overwrites = self._overwrites()
        try:
            return attempt(overwrites)
        except (ScheduleError, VerificationError):
            if not overwrites:
                raise
        # A donation is an offer: an input that is still needed when the result is written is left alone.
        return attempt({})
