"""Pick the winner, so that noise never wins.

The fastest of many noisy timings is partly lucky. So the finalists are timed again in turns, and the
best of them must then beat the default in a match whose rounds played no part in choosing it.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tedsl.tuning.messages import Candidate, Failure, Outcome

ROUND_SECONDS = 0.008
_LEAST_GAIN = 0.02
_CHANCE = 0.02
"""How often a candidate that is no faster may win the match's rounds by luck."""

Measure = Callable[[Sequence[Candidate], int], list[Outcome]]
"""Times candidates in turns for a number of rounds."""


class Format(NamedTuple):
    finalists: int
    heat_rounds: int
    match_rounds: int

    def cost(self, build_seconds: float, call_seconds: float) -> float:
        turn = call_seconds if call_seconds > 0.02 else ROUND_SECONDS + 2 * call_seconds + 0.002
        turns = (self.finalists + min(self.finalists, 3)) * self.heat_rounds + 2 * self.match_rounds
        return turns * turn + self.finalists * build_seconds / 2


_FORMATS = (Format(16, 11, 31), Format(8, 7, 21), Format(4, 5, 15), Format(2, 3, 11), Format(1, 0, 7))


def fitting_format(seconds: float, build_seconds: float, call_seconds: float) -> Format:
    """Return the most thorough finals that fit in ``seconds``, or else the shortest."""
    return next(
        (each for each in _FORMATS if each.cost(build_seconds, call_seconds) <= seconds), _FORMATS[-1]
    )


class Verdict(NamedTuple):
    winner: Candidate | None
    """``None`` if the default held its place."""
    seconds: float
    default_seconds: float


def run_finals(
    default: Candidate, finalists: Sequence[Candidate], form: Format, measure: Measure
) -> Verdict | Failure:
    """Return the verdict, or why the default could not be timed."""
    field = list(finalists)
    for survivors in (3, 1):
        if len(field) > survivors:
            outcomes = measure(field, max(form.heat_rounds, 3))
            timed = {
                each: times for each, times in zip(field, outcomes, strict=True) if isinstance(times, list)
            }
            field = _ranked(timed)[:survivors]
    baseline, *challengers = measure([default, *field], form.match_rounds)
    if isinstance(baseline, Failure):
        return baseline
    usual = statistics.median(baseline)
    if challengers and isinstance(times := challengers[0], list) and is_faster(times, baseline):
        return Verdict(field[0], usual * _ratio(times, baseline), usual)
    return Verdict(None, usual, usual)


def is_faster(times: Sequence[float], baseline: Sequence[float]) -> bool:
    """A sign test on the pairs of times, and a gain that is worth a record."""
    wins, rounds = sum(a < b for a, b in zip(times, baseline, strict=True)), len(times)
    luck = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    return luck <= _CHANCE and _ratio(times, baseline) <= 1 - _LEAST_GAIN


def _ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """Round by round, so that a machine whose speed drifts favours neither."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def _ranked(timed: dict[Candidate, list[float]]) -> list[Candidate]:
    typical = [statistics.median(each) for each in zip(*timed.values(), strict=True)]
    return sorted(timed, key=lambda candidate: _ratio(timed[candidate], typical))
