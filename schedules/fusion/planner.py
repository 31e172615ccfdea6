"""Decide which large tensors never exist whole: for both targets, by cost, within a budget of memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tedsl.analysis.access import nonunit
from tedsl.lang.tensor import ComputeOp
from tedsl.schedules.fusion import sorts
from tedsl.schedules.fusion.chunks import Chunks
from tedsl.schedules.fusion.flow import Node, can_hold
from tedsl.schedules.fusion.groups import Group
from tedsl.schedules.fusion.loops import open_loops
from tedsl.schedules.fusion.phases import Graph, Region, find_region, follow, objection
from tedsl.schedules.fusion.pricing import (
    DEFAULT_BUDGET,
    Budget,
    Prices,
    Pricing,
    Quote,
    feared_bytes,
    length,
    stored_bytes,
)
from tedsl.schedules.legality import is_movable
from tedsl.schedules.stage import Stage

if TYPE_CHECKING:
    from tedsl.schedules.templates.choices import Knob
    from tedsl.schedules.templates.request import Request

_SAVING_PASSES = (("sum_scatters",), ("online", "sum_picks"), ("defer_scale",))
"""Rewrites that can save a phase, or let a second axis be cut. Each set is kept if it lowers the cost."""
_RESPELLINGS = (("widen_rows",), ("free_sorts", "sparse_sums", "sum_gathers"), ("recompute_views",))
"""Rewrites for the readers that no chunk can serve. They are tried on a plan that is over the budget."""
_FLAGS = {"_and_".join(names) for names in (*_SAVING_PASSES, *_RESPELLINGS)}
_SMALL_SHARE = 8
"""A tensor under this part of the budget is just stored."""
_MOST_CUTS = 3
_MOST_AXES = 4
_LEAST_GAIN = 0.9
_MOST_OPTIONS, _MOST_SIZES = 8, 24
"""The ways to cut, and the sizes for each, that a tuner may try."""


class Grouping(NamedTuple):
    nodes: list[Node]
    groups: list[Group]


class Backend(NamedTuple):
    """What the planner needs to know of a kind of machine."""

    prepare: Callable[[Request], Grouping]
    """Applies the machine's own rewrites, inlines, and finds the row groups that there are without chunks."""
    prices: Prices
    is_alone: Callable[[Node, Request], bool]
    """Whether a stage gets a loop nest of its own, and joins no row group."""
    in_registers: Callable[[Sequence[Node], Request], Collection[Node]] = lambda nodes, request: ()


class Plan(NamedTuple):
    request: Request
    """With the schedule to go on with, which may be a new one."""
    chunks: Chunks
    grouping: Grouping
    """Outdated if there are chunks."""


class _Offer(NamedTuple):
    quote: Quote
    seed: Node
    region: Region | None = None
    stored: frozenset[Node] = frozenset()
    """What could be transient, but is cheaper to store than to compute again."""


def plan_fusion(request: Request, backend: Backend) -> Plan:
    earlier = dict(request.choices.knobs)
    best, applied = _finished(request, backend, ()), list[str]()
    for names in _RESPELLINGS:
        if best.quote().memory > best.budget.bytes and (other := _rewritten(request, applied, names)):
            plan = functools.partial(_finished, other, backend, (*applied, *names))
            if rival := _contest(best, plan, names, earlier):
                best, applied = rival, [*applied, *names]
    return Plan(best.request, best.chunks, best.grouping)


def _finished(request: Request, backend: Backend, applied: Sequence[str]) -> _Planner:
    """Plan a graph that has had the ``applied`` rewrites, with those others that save passes."""
    earlier = dict(request.choices.knobs)
    best = _Planner(request, backend)
    for names in _SAVING_PASSES:
        other = _rewritten(request, applied, names) if best.has_passes_to_save() else None
        if other and (rival := _contest(best, functools.partial(_Planner, other, backend), names, earlier)):
            best, applied = rival, [*applied, *names]
    best.finish()
    return best


def _rewritten(request: Request, applied: Sequence[str], names: Sequence[str]) -> Request | None:
    """Start again with more rewrites, unless those change nothing."""
    if request.rewrites.isdisjoint(names):
        return None
    other = request.restarted()
    return None if set(filter(other.rewrite, (*applied, *names))).isdisjoint(names) else other


def _contest(
    best: _Planner, plan: Callable[[], _Planner], names: Sequence[str], earlier: Mapping[str, Knob]
) -> _Planner | None:
    """Return another plan if it wins. The tuner should hear only of the knobs of the plan that is kept."""
    choices = best.request.choices
    kept, choices.knobs = choices.knobs, {}
    rival = plan()
    own, choices.knobs = choices.knobs, {}
    wins = choices.flag("_and_".join(names), rival.quote().score < best.quote().score)
    flags = {name: knob for name, knob in kept.items() if name in _FLAGS}
    choices.knobs = (own if wins else kept) | dict(earlier) | flags | choices.knobs
    return rival if wins else None


class _Planner:
    def __init__(self, request: Request, backend: Backend) -> None:
        self.request, self.backend, self.chunks = request, backend, Chunks()
        given = request.memory_budget
        self.budget = Budget(DEFAULT_BUDGET if given is None else given, given is not None)
        self.is_alone = functools.cache(
            lambda node: sorts.sort_of(node.stage) is not None or backend.is_alone(node, request)
        )
        self.grouping = backend.prepare(request)
        self.nodes = self.grouping.nodes
        if any(sorts.is_sort(node.stage) for node in self.nodes):
            self.nodes = sorts.graph_with_sorts(request.schedule)
        fused = {x.stage for group in self.grouping.groups for x in group.rows if group.is_internal(x)}
        self.whole = {node.stage for node in self.nodes if self._is_large(node)} - fused
        self.tried: set[Stage] = set()
        self.loop_time = self.loop_memory = 0.0
        """What the loops made so far cost beyond their stages' work, and the largest of their chunks."""
        self.offer = self._next_offer()

    def _is_large(self, node: Node) -> bool:
        if node.is_input or node.is_output or node.stage._stored_in is not None or node.stage._scan:
            return False
        if isinstance(node.stage.op, ComputeOp) and not (
            is_movable(node.stage) or sorts.can_chunk(node.stage)
        ):
            return False  # It is the first value of a scan or a scatter, whose memory it shares.
        return feared_bytes(node) * _SMALL_SHARE > self.budget.bytes

    def quote(self) -> Quote:
        """Return the price with the next offer taken, or, once all are, of the whole plan."""
        if self.offer:
            return self.offer.quote
        plain = self._pricing().without_chunks()
        time, memory = plain.time + self.loop_time, plain.memory + self.loop_memory
        return Quote(time * self.budget.penalty(memory), (), time, memory)

    def has_passes_to_save(self) -> bool:
        if self.offer is None:
            return bool(self.whole) and self._pricing().without_chunks().memory > self.budget.bytes
        region = self.offer.region
        return self.offer.quote.memory > self.budget.bytes or bool(region and len(region.phases) > 1)

    def finish(self) -> None:
        while self.offer:
            quote, _, region, stored = self.offer
            if region:
                self.whole |= {node.stage for node in region.touched() if self._is_large(node)}
                self._explain(region, stored)
                self.whole -= {node.stage for node in region.transient}
                open_loops(self.chunks, region, quote.sizes, self.is_alone)
                self.nodes = sorts.graph_with_sorts(self.request.schedule)
                self.loop_time += quote.loop_time
                self.loop_memory = max(self.loop_memory, quote.chunk)
            self.offer = self._next_offer()
        is_whole = self.whole | set(filter(self.chunks.shares_loop, self.chunks.parts))
        self.chunks.in_outputs = self._in_outputs([node for node in self.nodes if node.stage in is_whole])

    def _in_outputs(self, nodes: Sequence[Node]) -> dict[Stage, Stage]:
        hosts: dict[Stage, Stage] = {}
        for node in filter(self._is_large, nodes):
            if len(node.readers) == 1 and can_hold(node.readers[0], node, self.request.donated):
                hosts.setdefault(node.readers[0].stage, node.stage)
        return {stage: output for output, stage in hosts.items()}

    def _pricing(self) -> Pricing:
        whole = [node for node in self.nodes if node.stage in self.whole]
        backend = self.backend
        in_registers = backend.in_registers(self.nodes, self.request) if whole else ()
        free = self._in_outputs(self.nodes)
        large = {node for node in self.nodes if self._is_large(node) and node.stage not in free}
        whole = [node for node in whole if node in large and node not in in_registers]
        return Pricing(backend.prices, self.budget, self.nodes, whole, large, self.is_alone, in_registers)

    def _is_free(self, node: Node) -> bool:
        stage = node.stage
        is_taken = stage in self.chunks.parts or self.request.is_custom(stage)
        return not node.is_input and (is_movable(stage) or sorts.can_chunk(stage)) and not is_taken

    def _next_offer(self) -> _Offer | None:
        """Return the best plan for the largest tensor that is still stored whole and can be cut."""
        seeds = [node for node in self.nodes if node.stage in self.whole - self.tried and self._is_free(node)]
        if not seeds:
            return None
        free = set(filter(self._is_free, self.nodes))
        graph = Graph(self.nodes, free, set(filter(self._is_large, free)), self.chunks.members(self.nodes))
        pricing = self._pricing()
        for seed in sorted(seeds, key=lambda node: -stored_bytes(node)):
            self.tried.add(seed.stage)
            if seed not in pricing.in_registers and (offers := list(self._offers(seed, graph, pricing))):
                return self._choose(seed, offers, pricing)
        return None

    def _offers(self, seed: Node, graph: Graph, pricing: Pricing) -> Iterator[tuple[str, list[_Offer]]]:
        """Yield each way to cut ``seed`` under a name, with its offers for the sizes of a chunk."""
        longest = set(sorted(nonunit(seed.spatial), key=lambda axis: -length(axis.extent))[:_MOST_AXES])
        usable = []
        for axis in (each for each in seed.spatial if each in longest):
            if not sorts.allows(seed, [axis]):
                continue
            if reason := objection(seed, follow(seed, [axis], graph)):
                self.request.schedule._reasons.setdefault(seed.stage, reason)
            else:
                usable.append(axis)
        for count in range(1, _MOST_CUTS + 1):
            for axes in itertools.combinations(usable, count):
                cut = follow(seed, axes, graph)
                lean = find_region(cut, graph)
                name = "+".join(map(str, seed.dimensions(axes)))
                for suffix, stored in self._stores(lean, seed, pricing).items():
                    region = find_region(cut, graph, stored) if stored else lean
                    if (
                        seed in region.transient | stored
                        and region.phases
                        and region.holds_sorts_with_keys()
                        and (quotes := pricing.quotes(region, seed))
                    ):
                        yield name + suffix, [_Offer(quote, seed, region, stored) for quote in quotes]

    def _stores(self, region: Region, seed: Node, pricing: Pricing) -> dict[str, frozenset[Node]]:
        """Return ever larger sets of tensors to store for a later phase, in place of computing them there."""
        late = sorted(region.late, key=lambda node: (stored_bytes(node), node.number))
        small = {node for node in late if 2 * stored_bytes(node) <= stored_bytes(seed)}
        costly = {node for node in late if pricing.work(node) > pricing.traffic(node, stored_bytes(node))}
        wanted = [node for node in late if node in small or node in costly]
        totals = itertools.accumulate(map(feared_bytes, wanted))
        fitting = [node for node, total in zip(wanted, totals, strict=True) if 2 * total <= self.budget.bytes]
        options = {
            frozenset(wanted): ", storing all",
            frozenset(small): ", storing the small",
            frozenset(fitting): ", storing what fits",
            frozenset(): "",
        }
        return {suffix: nodes for nodes, suffix in options.items()}

    def _choose(self, seed: Node, offers: list[tuple[str, list[_Offer]]], pricing: Pricing) -> _Offer:
        plain = pricing.without_chunks()
        ranked = dict(sorted(offers, key=lambda each: each[1][0].quote.score)[:_MOST_OPTIONS])
        first, (best, *_) = next(iter(ranked.items()))
        assert best.region is not None
        pick = self.request.choices.pick
        # Tensors that have yet to get loops of their own must not hide that this one gets under the budget.
        apart = set(pricing.whole) - best.region.touched()
        later = sum(feared_bytes(x) for x in apart if x.stage not in self.tried and self._is_free(x))
        chunked, whole = (x.time * self.budget.penalty(x.memory - later) for x in (best.quote, plain))
        pays = best.quote.score < _LEAST_GAIN * plain.score or chunked < _LEAST_GAIN * whole
        name = pick(f"{seed.key}.cut", [*ranked, "none"], first if pays else "none")
        if name == "none":
            fits = plain.memory <= self.budget.bytes
            ratio = best.quote.time / plain.time
            reason = (
                "it fits the memory budget, and chunks would be no faster"
                if fits
                else f"chunks would take {ratio:.1f} times as long"
                + (", and miss the budget too" if self.budget.is_given else "; set memory_budget= to insist")
            )
            for node in best.region.transient:
                self.tried.add(node.stage)
                self.request.schedule._reasons[node.stage] = reason
            return _Offer(plain, seed)
        sized: dict[int | str, _Offer] = {
            sizes[0] if len(sizes := each.quote.sizes) == 1 else "x".join(map(str, sizes)): each
            for each in ranked[name][:_MOST_SIZES]
        }
        return sized[pick(f"{seed.key}.chunk", list(sized), next(iter(sized)))]

    def _explain(self, region: Region, stored: Collection[Node]) -> None:
        reasons = self.request.schedule._reasons
        for node in region.cut:
            if node in region.transient:
                reasons.pop(node.stage, None)
            elif node in stored:
                reasons[node.stage] = "a later phase reads it, which is cheaper than computing it again"
            elif node.stage in self.whole and (reason := objection(node, region.cut)):
                reasons[node.stage] = reason
