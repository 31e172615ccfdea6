"""``template``: a schedule written by hand, with knobs for the tuner to turn."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tedsl.driver.build import build
from tedsl.driver.calls import Call, Constant, Convention, Symbol
from tedsl.driver.captures import Captures
from tedsl.driver.scheduling import or_default, recorded_choices
from tedsl.driver.sharing import remember
from tedsl.driver.state import State, state_of
from tedsl.driver.targets import resolve_target
from tedsl.driver.tracing import trace
from tedsl.errors import DTypeError, ScheduleError, located
from tedsl.ir.expr import Var
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.tensor import Tensor
from tedsl.runtime.cache import make_key
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.records.values import is_option
from tedsl.schedules.schedule import Schedule
from tedsl.schedules.templates.choices import Choices
from tedsl.target import Target, parse_target
from tedsl.tuning.space import Plan, Space, shapes_of

_FIRST: Any = object()
_MOST_KERNELS = 256


class Knobs:
    """The first argument of a template. Which knobs it asks for may depend on the answers so far."""

    def __init__(self, choices: Choices, target: Target) -> None:
        self._choices = choices
        self._asked: dict[str, tuple[Any, ...]] = {}
        self.target = target
        """The machine to schedule for: its ``kind``, ``vector_bytes``, ``l1_bytes`` and so on."""

    def pick(self, name: str, options: Iterable[Any], default: Any = _FIRST) -> Any:
        """Return one of ``options``: numbers, strings, booleans, ``None``, or tuples of them.

        Until the template is tuned that is ``default``, or else the first.
        """
        if not isinstance(name, str):
            raise DTypeError(located(f"the name of a knob must be a string, not {type(name).__name__}"))
        if isinstance(options, str | set | frozenset) or not isinstance(options, Iterable):
            raise DTypeError(located(f"the options of the knob {name!r} must be a list, not {options!r}"))
        listed = [_plain(each) for each in options]
        if not listed:
            raise ScheduleError(located(f"the knob {name!r} has no options; give it at least one"))
        default = listed[0] if default is _FIRST else _plain(default)
        for option in (*listed, default):
            if not is_option(option):
                raise DTypeError(
                    located(
                        f"the knob {name!r} has the option {option!r}, which a record cannot hold; use "
                        "numbers, strings, booleans or tuples of them, and look other things up by those"
                    )
                )
        if self._asked.setdefault(name, (*listed, default)) != (*listed, default):
            raise ScheduleError(located(f"two different knobs are named {name!r}; rename one"))
        return self._choices.pick(name, listed, default)

    def flag(self, name: str, default: bool = False) -> bool:
        """Return ``True`` or ``False``."""
        return bool(self.pick(name, (False, True), bool(default)))

    def require(self, condition: bool, reason: str = "knobs.require failed") -> None:
        """Rule out the choices so far unless ``condition`` holds. That costs the tuner no trial."""
        if not condition:
            raise ScheduleError(located(f"the template rules out these choices: {reason}"))


def _plain(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, np.generic) else option


def template(
    fn: Callable[..., Any] | None = None,
    target: str | Target | None = None,
    static_argnames: str | Iterable[str] = (),
) -> Any:
    """Decorate ``fn(knobs, *args)``, which describes a computation and returns its schedule.

    The arguments become placeholders, scalars and constants as in ``jit``. The results are the outputs
    that the schedule was created for. ``tune`` searches the knobs.
    """
    if fn is None:
        return lambda fn: Template(fn, target, static_argnames)
    return Template(fn, target, static_argnames)


class Template:
    """What ``template`` returns. It uses the choices that tuning recorded, or else the defaults.

    Called with arrays, it computes the results. Called with tensors, it returns ``(schedule, args)``,
    as ``lower`` and ``build`` take them.
    """

    def __init__(
        self, function: Callable[..., Any], target: str | Target | None, static_argnames: str | Iterable[str]
    ) -> None:
        try:
            without_knobs = functools.partial(function, None)
            signature = inspect.signature(without_knobs)
        except (TypeError, ValueError):
            raise DTypeError(
                located(f"template takes a function whose first parameter is the knobs, not {function!r}")
            ) from None
        functools.update_wrapper(self, function, updated=())
        self.__signature__ = signature
        self._function = function
        self._name = str(getattr(function, "__name__", "template")).strip("<>")
        self._target = None if target is None else parse_target(target)
        self._convention = Convention(without_knobs, static_argnames, ())
        self._kernels: dict[tuple[Any, ...], Any] = {}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        call = self._convention.sort(args, keywords)
        if any(type(kind) is Symbol for kind in call.kinds):
            space = self._space(call)
            plan = or_default(self._recorded(space), lambda chosen: space.plans(Choices(chosen))[0])
            return plan.schedule(), plan.args
        key = call.arguments, call.keywords, tuple(call.kinds)
        entry: Any = self._kernels.get(key, (None,) * 4)
        state, replay, kernel, _ = entry
        captured = replay() if replay and state.unchanged and state.unchanged() else None
        if captured is None:
            made: list[tuple[State, Captures]] = []
            space = self._space(call, observe=lambda *each: made.append(each))
            kernel = or_default(self._recorded(space), space.build)
            state, captures = made[-1]
            # The entry keeps the objects among the arguments alive, since its key has their identities.
            remember(self._kernels, key, (state, captures.replay(), kernel, call.identities), _MOST_KERNELS)
            captured = captures.values
        return kernel(*call.inputs, *captured)

    def kernel_inputs(self, /, *args: Any, **keywords: Any) -> list[Any]:
        """Return what the kernel takes: the arrays and floats among these, and the captured arrays."""
        call, made = self._convention.sort(args, keywords), []
        self._space(call, observe=lambda _, captures: made.append(captures))
        return [*call.inputs, *made[-1].values]

    def build(self, choices: Mapping[str, Any], /, *args: Any, **keywords: Any) -> Kernel:
        """Return the kernel for these arguments with the knobs set by hand. The rest keep their defaults."""
        space, asked = self._space(self._convention.sort(args, keywords)), Choices(choices)
        space.plans(asked)
        for name, value in choices.items():
            if name not in asked.knobs:
                known = ", ".join(map(repr, asked.knobs)) or "none"
                raise ScheduleError(located(f"{self._name} has no knob {name!r} here; it has {known}"))
            if value not in asked.knobs[name].options:
                options = asked.knobs[name].options
                raise ScheduleError(located(f"the knob {name!r} takes one of {options}, not {value!r}"))
        return space.build(choices)

    def clear(self) -> None:
        """Forget the kernels, so that the next call looks for a record again."""
        self._kernels = {}

    def __repr__(self) -> str:
        return f"<template {self._name}>"

    @staticmethod
    def _recorded(space: Space) -> Mapping[str, Any] | None:
        return recorded_choices(lambda: space.computation, space.target)

    def _space(
        self,
        call: Call,
        machine: Target | None = None,
        observe: Callable[[State, Captures], None] | None = None,
    ) -> Space:
        target = machine or resolve_target(self._target or call.default_target)
        state = state_of(
            self._function,
            (),
            [leaf for leaf, kind in zip(call.leaves, call.kinds, strict=True) if type(kind) is Constant],
        )

        def run(choices: Choices) -> tuple[Schedule, list[Tensor | Var]]:
            made: list[Schedule] = []

            def record(*args: Any, **keywords: Any) -> None:
                made.append(self._function(Knobs(choices, target), *args, **keywords))

            traced, captures = trace(record, call, state)
            inputs = traced.graph.inputs
            if observe:
                observe(state, captures)
            if not isinstance(made[0], Schedule):
                raise DTypeError(
                    f"the template {self._name} must return its schedule, as te.create_schedule made it, "
                    f"not {type(made[0]).__name__}"
                )
            return made[0], [*inputs, *(tensor for op in made[0]._given for tensor in op.outputs)]

        def make(choices: Mapping[str, Any] | None) -> Kernel:
            return build(*run(Choices(choices)), target, self._name)

        schedule, args = run(Choices())
        computation = make_key("template", self._name, fingerprint(schedule._given, args, names=False))
        shapes = shapes_of(args[: len(call.inputs)])
        return Space(self._name, shapes, target, computation, lambda picks: [Plan.of(*run(picks), {})], make)
