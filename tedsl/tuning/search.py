"""Choose what to try next.

Most proposals change one knob of the fastest candidate that still has an untried neighbour. The options
nearest to the default go first: a template that has a cost model lists its runners-up in that order. Once
those have been tried, Optuna's TPE sampler makes every other proposal. A neighbour stands in when Optuna
repeats itself, so no schedule is measured twice, and a small space is searched to its end.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.errors import ScheduleError, TargetError, install_line
from tedsl.runtime.cache import make_key
from tedsl.runtime.records.values import Trial
from tedsl.schedules.templates.choices import Choices, Knob
from tedsl.tuning.messages import Candidate
from tedsl.tuning.space import Plan, Space
from tedsl.tuning.transport import pack

_MOST_MISSES = 2000
"""So many proposals in a row that are ruled out, or give a known schedule, end the search."""
_NEAREST = 3
"""Options on each side of a default that are tried before the sampler starts."""


class Point(NamedTuple):
    """One setting of the knobs, and what the template made of it."""

    choices: dict[str, Any]
    knobs: dict[str, Knob]
    schedule: str
    plans: list[Plan]
    error: Exception | None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.schedule, pack(self.plans, self.plans[0].outputs))


class _Asking(Choices):
    """Notes the answers, and has ``suggest`` give those that ``values`` lacks."""

    def __init__(self, values: Mapping[str, Any], suggest: Callable[[str, Knob], Any] | None) -> None:
        super().__init__(values)
        self.answers: dict[str, Any] = {}
        self._suggest = suggest

    def pick(self, name: str, options: Sequence[Any], default: Any) -> Any:
        if self._suggest and name not in self.values:
            super().pick(name, options, default)
            self.values[name] = self._suggest(name, self.knobs[name])
        self.answers[name] = super().pick(name, options, default)
        return self.answers[name]


def visit(
    space: Space, values: Mapping[str, Any], suggest: Callable[[str, Knob], Any] | None = None
) -> Point:
    """Run the template. What it raises becomes the point's ``error``."""
    asking = _Asking(values, suggest)
    try:
        plans = space.plans(asking)
    except Exception as error:
        return Point(asking.answers, asking.knobs, make_key(_spelled(asking.answers)), [], error)
    return Point(asking.answers, asking.knobs, plans[0].digest, plans, None)


def _spelled(choices: Mapping[str, Any]) -> str:
    return json.dumps(choices, sort_keys=True)


class Search:
    def __init__(self, space: Space, seed: int | None) -> None:
        self._space = space
        self._model = _Model(seed)
        self._random = random.Random(seed)
        self._tried: set[str] = set()
        """Settings, spelled out."""
        self._taken: set[str] = set()
        """Schedules."""
        self._neighbours: dict[str, Iterator[dict[str, Any]]] = {}
        self._ranks: dict[str, float] = {}
        """Both by setting, for those whose neighbours are not used up."""
        self._uses = collections.Counter[tuple[str, str]]()
        """How many of the points taken had each option of each knob."""
        self._is_sampling = False
        self.has_company = False
        """Whether another tuner is at work on the same records. In the same order, it would try the same."""

    def take(self, point: Point) -> bool:
        """Note that ``point`` is being tried, and tell whether its schedule is new."""
        setting = _spelled(point.choices)
        if setting not in self._ranks and setting not in self._tried:
            self._neighbours[setting] = self._around(point.choices, point.knobs)
            self._ranks[setting] = math.inf
            self._uses.update((name, repr(option)) for name, option in point.choices.items())
        self._tried.add(setting)
        is_new = point.schedule not in self._taken
        self._taken.add(point.schedule)
        return is_new

    def tell(self, point: Point, trial: Trial) -> None:
        self.take(point)
        if trial.seconds is not None and (setting := _spelled(point.choices)) in self._ranks:
            self._ranks[setting] = trial.seconds
        self._model.add(point, trial.seconds)

    def propose(self, has_time: Callable[[], bool]) -> Point | None:
        """Return a point with a new schedule, or with an error worth a trial."""
        for misses in range(_MOST_MISSES):
            if not has_time():
                return None
            if not misses and self._is_sampling and self._random.random() < 0.5:
                with self._model.asking() as suggest:
                    point = visit(self._space, {}, suggest)
            elif (neighbour := self._next_neighbour()) is not None:
                point = neighbour
            else:
                break
            if self.take(point):
                if not isinstance(point.error, ScheduleError):
                    return point
                self._model.add(point, None)
        return None

    def _next_neighbour(self) -> Point | None:
        while self._ranks:
            centre = min(self._ranks, key=self._ranks.__getitem__)
            for values in self._neighbours[centre]:
                if (setting := _spelled(values)) not in self._tried:
                    point = visit(self._space, values)
                    # Changing one knob may add or remove others.
                    if _spelled(point.choices) != setting:
                        self._tried.add(setting)
                    return point
            del self._ranks[centre], self._neighbours[centre]
        return None

    def _around(self, choices: dict[str, Any], knobs: dict[str, Knob]) -> Iterator[dict[str, Any]]:
        changes = _changes(choices, knobs)
        self._random.shuffle(changes)
        changes.sort(key=lambda change: (self._uses[change[0], repr(change[1])], change[2]))
        while changes:
            name, option, distance = changes.pop(
                self._random.randrange(len(changes)) if self.has_company else 0
            )
            self._is_sampling |= distance > _NEAREST or self._uses[name, repr(option)] > 0
            yield choices | {name: option}


def _changes(choices: Mapping[str, Any], knobs: Mapping[str, Knob]) -> list[tuple[str, Any, int]]:
    """Return each other option of each knob, and how far it stands from the default."""
    changes = []
    for name, knob in knobs.items():
        _, options, _ = _parameter(name, knob)
        first = options.index(knob.default)
        changes += [(name, each, abs(k - first)) for k, each in enumerate(options) if each != choices[name]]
    return changes


class _Model:
    """An Optuna study in which each knob is the position of its value among its options."""

    def __init__(self, seed: int | None) -> None:
        try:
            import optuna
        except ImportError:
            raise TargetError(f"tuning needs Optuna: {install_line('tune')}") from None
        self._optuna = optuna
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, group=True)
            self._study = optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)

    @contextlib.contextmanager
    def asking(self) -> Iterator[Callable[[str, Knob], Any]]:
        trial = self._study.ask()

        def suggest(name: str, knob: Knob) -> Any:
            label, options, is_ordered = _parameter(name, knob)
            if is_ordered:
                return options[trial.suggest_int(label, 0, len(options) - 1)]
            return options[trial.suggest_categorical(label, range(len(options)))]

        try:
            yield suggest
        finally:
            # All results reach the study through `add`, whoever proposed them. The sampler ignores this one.
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)

    def add(self, point: Point, seconds: float | None) -> None:
        kinds, positions, distributions = self._optuna.distributions, {}, {}
        for name, knob in point.knobs.items():
            label, options, is_ordered = _parameter(name, knob)
            positions[label] = options.index(point.choices[name])
            distributions[label] = (
                kinds.IntDistribution(0, len(options) - 1)
                if is_ordered
                else kinds.CategoricalDistribution(range(len(options)))
            )
        value = math.inf if seconds is None else seconds
        self._study.add_trial(
            self._optuna.trial.create_trial(params=positions, distributions=distributions, value=value)
        )


def _parameter(name: str, knob: Knob) -> tuple[str, list[Any], bool]:
    """Optuna fixes a parameter's range, so a knob whose options depend on another is several parameters."""
    is_ordered = len(knob.options) > 2 and all(type(each) in (int, float) for each in knob.options)
    options = sorted(knob.options) if is_ordered else list(knob.options)
    return f"{name!r} of {options!r}", options, is_ordered
