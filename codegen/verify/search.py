"""Look for a witness: an iteration, at some concrete sizes, in which given conditions all hold.

The search halves the ranges of the loop variables, and drops each part that interval arithmetic
rules out. Its steps are rationed, so the time stays linear in the size of the program.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tedsl.codegen.verify.intervals import YES, Evaluator, Span, narrowed
from tedsl.codegen.verify.survey import Access, Place, Survey
from tedsl.ir import fold
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import TRUE, Address, Binary, Const, Expr, Has, Lanes, Load, Role, Var
from tedsl.ir.paths import path_condition, paths_to
from tedsl.ir.stmt import THREAD_INDICES, Buffer, For, Store, expressions

Box: TypeAlias = dict[Expr, Span]
Point: TypeAlias = dict[Expr, int]
Goal: TypeAlias = tuple[Expr, Span]
"""An expression, and the interval in which it is to lie."""

_STEPS_OF_ONE_SEARCH = 150
_STEPS_AT_LEAST, _STEPS_FOR_EACH_ACCESS = 3000, 10
_SIZE_FAMILIES = ((1103, 587, 331, 151, 71, 37), (5, 3, 2, 7, 4, 1), (8, 4, 6, 12, 2, 16))
"""Odd sizes that overrun any usual tile, sizes that fit within one, and even ones, whose rows align."""
_ADDRESS = 1027
_FEW_POINTS = 32
_AIMS: tuple[Callable[[int, int], int], ...] = (
    lambda length, _: 0,
    lambda length, _: length - 1,
    lambda length, k: (length - 1) * (k % 2),
    lambda length, k: (length - 1) * (1 - k % 2),
    lambda length, _: min(1, length - 1),
    lambda length, _: length // 2,
    lambda length, k: (7919 * (k + 3) ** 3) % length,
)
"""Where to look first along the k-th variable. Faults gather at the ends."""


class Undecided(Exception):
    """The search ran out of steps, or met a condition on values that it cannot know."""


class Region(NamedTuple):
    """The points of ``box`` that meet the ``goals``."""

    box: Box
    goals: tuple[Goal, ...]

    def where(self, *goals: Goal) -> Region:
        return Region(self.box, (*self.goals, *goals))

    def limited(self, limits: Mapping[Expr, Span]) -> Region:
        box = dict(self.box)
        for variable, (low, high) in limits.items():
            if variable in box:
                box[variable] = max(box[variable][0], low), min(box[variable][1], high)
        return Region(box, self.goals)

    def pinned(self, point: Point, variables: Iterable[Expr]) -> Region:
        return self.limited({each: (point[each], point[each]) for each in variables if each in point})

    def at(self, access: Access, element: Sequence[int]) -> Region:
        return self.where(*((index, (at, at)) for index, at in zip(access.indices, element, strict=True)))


class Search:
    """One possible call: ``sizes``, and ``data``, the value of every element of every integer input."""

    def __init__(self, survey: Survey, sizes: Point, data: int = 0) -> None:
        self.survey, self.sizes, self.data = survey, sizes, data
        self._evaluator = Evaluator()
        self._steps = _STEPS_AT_LEAST + _STEPS_FOR_EACH_ACCESS * len(survey.accesses)
        self._regions: dict[Place, Region] = {survey.root: Region({}, ())}
        self._assumed: dict[Place, dict[Expr, Span] | None] = {}

    @cached_property
    def _inputs(self) -> set[Buffer | Var]:
        written = {access.buffer for access in self.survey.accesses if access.writes}
        return set(self.survey.function.parameters) - written - self.survey.function.outputs

    def key(self, variable: Expr) -> Expr:
        """Return the name of a variable in a box: loops that are bound to one thread index share it."""
        return self.survey.indices.get(variable, variable)

    def span(self, value: Expr, box: Box, known: dict[Expr, Span] | None = None) -> Span:
        if type(value) is Const:
            return int(value.value), int(value.value)
        return self._evaluator.span(value, {} if known is None else known, functools.partial(self._leaf, box))

    def value(self, value: Expr, point: Point) -> int | None:
        low, high = self.span(value, {variable: (at, at) for variable, at in point.items()})
        return low if low == high else None

    def element(self, access: Access, point: Point) -> list[int] | None:
        found = [at for index in access.indices if (at := self.value(index, point)) is not None]
        return found if len(found) == len(access.indices) else None

    def span_at(self, value: Expr, place: Place) -> Span | None:
        """Bound ``value`` over all visits of ``place``, without a search. None means that there are none."""
        if place not in self._assumed:
            region, known = self.region(place), {}  # type: ignore[var-annotated]
            self._assumed[place] = None if self._open_goals(region, known) is None else known
        assumed = self._assumed[place]
        return None if assumed is None else self.span(value, self.region(place).box, assumed)

    def region(self, place: Place) -> Region:
        """Return the iterations that reach ``place``."""
        if place not in self._regions:
            assert place.parent
            outside = self.region(place.parent)
            if isinstance(place.header, For):
                self._regions[place] = self._inside(place.header, place, outside)
            else:
                assert place.condition is not None
                self._regions[place] = outside.where(*_holding(place.condition))
        return self._regions[place]

    def region_of(self, access: Access, lazily: bool = False) -> Region:
        """Return the iterations that make ``access``; ``lazily``, those that also use what it loads."""
        (statement, place), region = access.spot, self.region(access.spot.place)
        region = region.where(*_holding(access.mask))
        lanes = {node for root in (*access.indices, access.mask) for node in self._evaluator.order(root)}
        region = Region(region.box | {n: (0, n.count - 1) for n in lanes if type(n) is Lanes}, region.goals)
        if lazily and access.load is not None:
            region = region.where(*_holding(path_condition(paths_to(expressions(statement))[access.load])))
            # Some data will take the branch. Writes keep such guards, which may single out one writer.
            region = Region(region.box, tuple(goal for goal in region.goals if not goal[0].has & Has.READ))
        if lazily and place.launch and isinstance(statement, Store) and statement.buffer.scope != "local":
            # Of the threads that would all make the same store, only the first does. But what a launch
            # allocates, each block has for itself.
            of_grid = (
                statement.buffer.scope == "global" and not self.survey.allocated_at(statement.buffer).launch
            )
            tested = frozenset().union(*(goal.free for goal, _ in region.goals))
            idle = [
                THREAD_INDICES[tag]
                for tag in place.launch.bound
                if not place.is_under(tag) and (of_grid or "thread" in tag)
            ]
            region = region.limited({index: (0, 0) for index in idle if index not in tested})
        return region

    def _inside(self, loop: For, place: Place, outside: Region) -> Region:
        box = dict(outside.box)
        if place.launch and place.launch.spot.statement is loop:
            for tag, index in THREAD_INDICES.items():
                ends = (self.span(each.loop.end, box)[1] for each in place.launch.bound.get(tag, ()))
                box[index] = 0, max(ends, default=1) - 1
        begin, end = self.span(loop.begin, box), self.span(loop.end, box)
        low, high = (
            box.get(self.key(loop.variable), (begin[0], end[1])) if loop.thread else (begin[0], end[1])
        )
        box[self.key(loop.variable)] = max(low, begin[0]), min(high, end[1] - 1)
        goals = [(loop.begin <= loop.variable, YES)] if begin[0] != begin[1] else []
        goals += [(loop.variable < loop.end, YES)] if end[0] != end[1] else []
        return Region(box, (*outside.goals, *goals))

    def _leaf(self, box: Box, node: Expr) -> Span | None:
        if found := box.get(self.survey.indices.get(node, node)):
            return found
        if node in self.sizes:
            return self.sizes[node], self.sizes[node]
        if isinstance(node, Load):
            return (self.data, self.data) if node.buffer in self._inputs else None
        if isinstance(node, Lanes):
            return 0, node.count - 1
        return (_ADDRESS, _ADDRESS) if isinstance(node, Address) else None

    def examples(self, region: Region) -> Iterator[Point]:
        """Yield all points of a small region, and of any other a few from its corners and its middle."""
        ranges = {
            variable: range(low, high + 1) for variable, (low, high) in region.box.items() if low < high
        }
        if math.prod(each.stop - each.start for each in ranges.values()) <= _FEW_POINTS:
            targets: Iterable[Sequence[int]] = itertools.product(*ranges.values())
        else:
            targets = (
                [each[aim(each.stop - each.start, k)] for k, each in enumerate(ranges.values())]
                for aim in _AIMS
            )
        seen = []
        for values in targets:
            target = dict(zip(ranges, values, strict=True))
            point = self.witness(region, target)
            if point is not None and point not in seen:
                seen.append(point)
                yield point

    def witness(self, region: Region, target: Point | None = None) -> Point | None:
        """Return a point of ``region``, near ``target``, if one can be found."""
        try:
            return self.solve(region, target)
        except Undecided:
            return None

    def solve(self, region: Region, target: Point | None = None) -> Point | None:
        """Return a point of ``region``, or None if there certainly is none."""
        target, pending, doubtful = target or {}, [region], False
        weights: dict[Expr, dict[Expr, int]] = {}
        last = max(self._steps - _STEPS_OF_ONE_SEARCH, 0)
        while pending:
            if self._steps <= last:
                raise Undecided
            self._steps -= 1
            box, goals = pending.pop()
            spans: dict[Expr, Span] = {}
            still_open = self._open_goals(Region(box, goals), spans)
            if still_open is None:
                continue
            if not still_open:
                return {v: min(max(target.get(v, low), low), high) for v, (low, high) in box.items()}
            best, variable = 0, None
            for goal, _ in still_open:
                if goal not in weights:
                    weights[goal] = self._weights(goal, box, spans)
                for each, weight in weights[goal].items():
                    if (sway := weight * (box[each][1] - box[each][0])) > best:
                        best, variable = sway, each
            if variable is None:
                doubtful = True
                continue
            low, high = box[variable]
            middle = (low + high) // 2
            halves = (middle + 1, high), (low, middle)
            for half in halves if target.get(variable, low) <= middle else halves[::-1]:
                pending.append(Region(box | {variable: half}, still_open))
        if doubtful:
            raise Undecided
        return None

    def _open_goals(self, region: Region, spans: dict[Expr, Span]) -> tuple[Goal, ...] | None:
        """Return the goals that the box leaves in doubt, or None if one fails. Each assumes the earlier."""
        if any(low > high for low, high in region.box.values()):
            return None
        still_open: list[Goal] = []
        for goal in region.goals:
            value, (least, most) = goal
            low, high = self.span(value, region.box, spans)
            if high < least or low > most:
                return None
            if low < least or high > most or still_open:
                still_open.append(goal)
                spans[value] = max(low, least), min(high, most)
                if least == 1 and value.dtype == BOOL and low != high:
                    spans |= {side: narrowed(side, value, spans) for side in value.operands if side in spans}
        return tuple(still_open)

    def _weights(self, root: Expr, box: Box, spans: dict[Expr, Span]) -> dict[Expr, int]:
        """Estimate the stride of each variable in ``root``: deciding the coarsest first prunes the most."""
        strides, found = {root: 1}, {}
        for node in reversed(self._evaluator.order(root)):
            stride = strides.get(node, 1)
            if self.key(node) in box:
                found[self.key(node)] = stride
            scales = [1] * len(node.operands)
            if isinstance(node, Binary) and node.operator == "*":
                scales = [max(1, *map(abs, spans.get(side, YES))) for side in (node.right, node.left)]
            for operand, scale in zip(node.operands, scales, strict=True):
                strides[operand] = max(strides.get(operand, 1), stride * scale)
        return found

    def spell(self, point: Point, loops: Sequence[For]) -> str:
        """Write the iteration of ``loops`` at ``point``, with the sizes that it needs."""
        named = {self.key(loop.variable): loop.thread or loop.variable.name for loop in loops}
        parts = [f"{name} = {point[key]}" for key, name in named.items() if key in point]
        return ", ".join(parts + [f"{size} = {value}" for size, value in self.sizes.items()])


def _holding(condition: Expr) -> list[Goal]:
    return [] if condition is TRUE else [(part, YES) for part in fold.conjuncts(condition)]


def call_variables(survey: Survey) -> list[Var]:
    """Return the sizes and the integers that a caller chooses."""
    found: dict[Var, None] = {}
    for parameter in survey.function.parameters:
        for value in parameter.shape if isinstance(parameter, Buffer) else (parameter,):
            found |= dict.fromkeys(sorted(value.free, key=lambda variable: variable.serial))
    return [each for each in found if each.dtype == INDEX or each.role is Role.SIZE]


def sample_calls(survey: Survey) -> list[Search]:
    """Return a search for each of a few choices of sizes that the kernel would accept, or would count."""
    searches = _sample_arguments(survey)
    for count, _ in survey.function.counts:
        most = ((each.sizes, each.span(count.axis.extent, {})[0]) for each in searches)
        searches = [Search(survey, {**sizes, count: n}) for sizes, rows in most for n in (rows, rows // 3)]
    return searches


def _sample_arguments(survey: Survey) -> list[Search]:
    variables = call_variables(survey)
    if not variables:
        return [Search(survey, {})]
    conditions = dict.fromkeys(each.condition for each in survey.function.preconditions)
    searches = []
    for family in _SIZE_FAMILIES:
        falling = [family[k % len(family)] for k in range(len(variables))]
        scalars_small = [0 if v.role is Role.SCALAR else family[0] for v in variables]
        for values in falling, falling[::-1], [family[0]] * len(variables), scalars_small:
            search = Search(survey, dict(zip(variables, values, strict=True)))
            if all(search.span(condition, {}) == YES for condition in conditions):
                searches.append(search)
                break
    return searches
