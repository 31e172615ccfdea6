"""Check a gradient against finite differences, with steps that shrink until the estimate settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tedsl.testing._comparison import Mismatch, Subject, Tolerance

DEFAULT_STEP = 2.0**-10
_SHRINK = 4
_MOST_STEPS = 40
_STEPS_FOR_A_GROUP = 6
_GROUPS = 32
"""A larger input is moved in this many groups of elements, and only a group that fails is split."""
_TOLERATED_SHARE = 0.25
"""Of the elements, how many may have no derivative to compare with."""

Outputs = Sequence[np.ndarray]


class Slope(NamedTuple):
    value: float
    kink: float
    """The slope on the right less that on the left."""
    noise: float
    """A bound on the error from rounding."""


class Differences:
    """The slopes of ``sum(heads * function(x))`` at one ``x``. They are kept, to serve every target."""

    def __init__(
        self,
        function: Callable[[np.ndarray], Outputs],
        x: np.ndarray,
        heads: Outputs,
        step: float = DEFAULT_STEP,
        precision: float = 2.0**-52,
    ) -> None:
        self._function, self._heads, self._step, self._precision = function, heads, step, precision
        self._shape, self._x = x.shape, x.astype(np.float64).ravel()
        self._centre = function(self._x.reshape(self._shape).copy())
        self._known: dict[tuple[int, int, int], Slope] = {}
        self._movable = np.flatnonzero(np.isfinite(self._x))
        # Few bits and powers of two keep the steps exact. Unequal sizes keep errors from cancelling.
        random = np.random.default_rng(0)
        weights = random.integers(8, 16, self._x.size) / 8 * random.choice([-1, 1], self._x.size)
        self._direction = np.ldexp(weights, np.maximum(np.frexp(self._x)[1] - 1, 0))

    def check(self, subject: Subject, gradient: np.ndarray, tolerance: Tolerance) -> int:
        """Raise if ``gradient`` is wrong. Otherwise return how many of its elements were confirmed."""
        if gradient.shape != self._shape:
            raise AssertionError(
                f"{subject.title} has shape {gradient.shape}, but the input has {self._shape}{subject.run}"
            )
        gradient = gradient.astype(np.float64).ravel()
        allowed = tolerance.allowed(gradient)
        count = self._movable.size
        groups = min(count, _GROUPS)
        pending = [(count * k // groups, count * (k + 1) // groups) for k in reversed(range(groups))]
        wrong: list[Mismatch] = []
        undecided: list[int] = []
        most_undecided = max(1, _TOLERATED_SHARE * count)
        with np.errstate(all="ignore"):
            while pending and len(wrong) < _GROUPS and len(undecided) <= most_undecided:
                start, stop = pending.pop()
                if stop - start > 1:
                    if not self._group_agrees(start, stop, gradient, allowed):
                        pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                    continue
                position = int(self._movable[start])
                verdict = self._judge(start, float(gradient[position]), float(allowed[position]))
                if verdict is None:
                    undecided.append(position)
                elif isinstance(verdict, Mismatch):
                    wrong.append(verdict)
        if wrong:
            worst = max(wrong, key=lambda mismatch: mismatch.severity)
            notes = [f"input there  {float(self._x[worst.position])!r}"]
            raise subject.failure(worst, f"{len(wrong)}{' or more' if pending else ''}", self._shape, notes)
        if len(undecided) > most_undecided:
            index = tuple(map(int, np.unravel_index(undecided[0], self._shape)))
            raise AssertionError(
                f"{subject.title} cannot be checked: finite differences do not settle at {len(undecided)} "
                f"or more of {count} elements, such as {index}{subject.run}. The function jumps or is noisy "
                "there; choose other inputs"
            )
        return count - len(undecided)

    def _group_agrees(self, start: int, stop: int, gradient: np.ndarray, allowed: np.ndarray) -> bool:
        members = self._movable[start:stop]
        claimed = (gradient[members] * self._direction[members]).sum()
        limit = np.linalg.norm(allowed[members] * self._direction[members])
        return any(
            abs(slope.value - claimed) <= limit for slope in self._estimates(start, stop, _STEPS_FOR_A_GROUP)
        )

    def _judge(self, number: int, claimed: float, allowed: float) -> Mismatch | bool | None:
        """Return True if the element's derivative is ``claimed``, and None if there is no telling."""
        position = int(self._movable[number])
        length = float(self._direction[position])
        best, doubt = Slope(math.nan, 0.0, 0.0), math.inf
        recent: list[tuple[float, float]] = []
        for raw in self._estimates(number, number + 1, _MOST_STEPS):
            slope = Slope(raw.value / length, abs(raw.kink / length), abs(raw.noise / length))
            if abs(slope.value - claimed) <= allowed:
                return True
            recent = [*recent[-2:], (slope.value, slope.kink / 2)]
            # Two estimates can agree by chance, so it takes three. A step across a pole shows in the kink.
            if len(recent) == 3 and (own := float(np.ptp(recent, axis=0).max()) + slope.noise) < doubt:
                best, doubt = slope, own
            if doubt <= max(allowed, slope.noise):
                break
        if doubt == math.inf:
            return None
        # At a kink, any slope between the two one-sided ones is right.
        margin = allowed + 4 * doubt + best.kink / 2
        if abs(best.value - claimed) <= margin:
            return True if doubt <= max(allowed, 0.01 * max(abs(best.value), best.kink)) else None
        return Mismatch(position, claimed, best.value, margin)

    def _estimates(self, start: int, stop: int, steps: int) -> Iterator[Slope]:
        """Yield Richardson's extrapolation of each two central differences, while the steps move ``x``."""
        for level in range(1, steps):
            coarse, fine = self._slope(start, stop, level - 1), self._slope(start, stop, level)
            if fine.noise == math.inf:
                return
            yield Slope(
                fine.value + (fine.value - coarse.value) / (_SHRINK**2 - 1),
                fine.kink + (fine.kink - coarse.kink) / (_SHRINK - 1),
                fine.noise,
            )

    def _slope(self, start: int, stop: int, level: int) -> Slope:
        if (start, stop, level) not in self._known:
            self._known[start, stop, level] = self._measure(
                self._movable[start:stop], self._step / _SHRINK**level
            )
        return self._known[start, stop, level]

    def _measure(self, members: np.ndarray, step: float) -> Slope:
        shift = np.zeros_like(self._x)
        shift[members] = step * self._direction[members]
        if np.any(np.abs(shift[members]) < 16 * self._precision * np.abs(self._x[members])):
            return Slope(math.nan, math.nan, math.inf)
        above, below = (self._function(np.reshape(self._x + each, self._shape)) for each in (shift, -shift))
        right = left = size = 0.0
        for head, high, centre, low in zip(self._heads, above, self._centre, below, strict=True):
            # Subtracting before summing keeps the outputs that did not move from adding noise.
            right += float(np.sum(head * (high - centre)))
            left += float(np.sum(head * (centre - low)))
            size += float(np.sum(np.abs(head * centre), where=(high != centre) | (low != centre)))
        return Slope((right + left) / (2 * step), (right - left) / step, self._precision * size / step)
