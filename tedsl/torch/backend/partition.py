"""Cut a traced graph into regions that become kernels, and the calls that stay with PyTorch.

A step that can be lowered is deferred. When a call of PyTorch's needs some results, the deferred steps behind
those become one region, and the others wait on. A barrier takes them all. PyTorch's calls keep their order,
so they draw the same random numbers.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import torch

from tedsl.torch.backend import costs, lowering
from tedsl.torch.backend.copies import insert_copies
from tedsl.torch.backend.emit import Emitter
from tedsl.torch.backend.loops import long_loops
from tedsl.torch.backend.region import Region
from tedsl.torch.backend.sizes import symbols_in
from tedsl.torch.backend.steps import Kind, Step, TracedGraph, Unsupported, Value

_MOST_STEPS = 200
"""In one region, to bound the time that its kernels take to compile."""
_SLOWER = "PyTorch is expected to be as fast"


@dataclass
class Plan:
    module: torch.fx.GraphModule
    regions: list[Region] = field(default_factory=list)
    left: dict[Step, str] = field(default_factory=dict)
    """Why each of these steps stays with PyTorch."""


class _Again(Exception):
    """Some steps have been given back to PyTorch, which moves the cuts."""


def partition(graph: TracedGraph, everything: bool) -> Plan:
    """With ``everything``, costs are ignored, and all that can be lowered is."""
    for step in graph.steps:
        if step.kind in (Kind.COMPUTE, Kind.VIEW):
            try:
                lowering.check(step, graph.masks)
            except Unsupported as problem:
                _give_back(step, str(problem))
    if not everything:
        _give_back_inner_products(graph)
    cuts: set[Step] = set()
    for loop in list(long_loops(graph)):
        cuts.update(loop.cuts)
        for step in loop.indexing:
            _give_back(step, "its index changes in a long loop, whose iterations share a kernel")
    while True:
        insert_copies(graph)
        try:
            return _Partitioner(graph, cuts, everything).plan()
        except _Again:
            continue


def _give_back(step: Step, reason: str) -> None:
    if step.kind in (Kind.COMPUTE, Kind.VIEW):
        step.kind, step.reason = Kind.BARRIER if step.written else Kind.PURE, reason
        for value in step.made:
            value.parent = None


def _give_back_inner_products(graph: TracedGraph) -> None:
    """Of a model's layers only the last may join its loss, which keeps regions small."""
    feeds_layer: set[Value] = set()
    for step in reversed(graph.steps):
        is_inner = any(each.owner in feeds_layer for each in (*step.made, *step.written))
        if is_inner and costs.large_product(step):
            _give_back(step, _SLOWER)
        if is_inner or costs.is_dense_layer(step):
            feeds_layer.update(each.owner for each in step.operands)


class _Partitioner:
    def __init__(self, graph: TracedGraph, cuts: set[Step], everything: bool) -> None:
        self._graph, self._cuts, self._everything = graph, cuts, everything
        self._emitter = Emitter(graph, torch.is_grad_enabled())
        self._regions: list[Region] = []
        self._left: dict[Step, str] = {}
        self._deferred: dict[Step, set[Step]] = {}
        """Each with the steps that must be in its region, or in an earlier one."""
        self._done: set[Step] = set()
        self._readers: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in graph.steps:
            if step.kind is not Kind.VIEW:
                for value in self._sources(step.operands)[0]:
                    self._readers[value].append(step)

    def plan(self) -> Plan:
        for step in self._graph.steps:
            if step.kind is Kind.VIEW:
                continue
            if step in self._cuts:
                self._flush(self._deferred)
            if step.kind is Kind.COMPUTE and all(x.owner.step in self._deferred for x in step.written):
                self._defer(step)
                continue
            self._refuse_masks(step.tensors)
            is_barrier = step.kind is Kind.BARRIER or step.written
            self._flush(self._deferred if is_barrier else self._producers(step))
            if step.reason or step.written:
                self._left[step] = step.reason or "it writes to a tensor that is already in memory"
            self._emitter.step(step)
            self._done.add(step)
        return Plan(self._emitter.module(), self._regions, self._left)

    def _sources(self, values: Iterable[Value]) -> tuple[list[Value], list[Step]]:
        """Return the tensors that ``values`` are or view, and the steps that make those views."""
        sources: dict[Value, None] = {}
        views: dict[Step, None] = {}
        waiting = list(values)[::-1]
        while waiting:
            value = waiting.pop()
            # Once a detached view exists, PyTorch may give it a history of its own.
            if not (value.parent and value.step) or (value.detached and value in self._emitter.located):
                sources[value] = None
            elif value.step not in views:
                views[value.step] = None
                waiting += value.step.operands[::-1]
        return list(sources), list(views)

    def _producers(self, step: Step) -> set[Step]:
        return {each.step for each in self._sources(step.operands)[0] if each.step in self._deferred}

    def _defer(self, step: Step) -> None:
        self._deferred[step] = self._producers(step)
        for value in step.written:
            # Only the last contents of a tensor leave its region, so all that used earlier ones are inside.
            self._deferred[cast(Step, value.owner.step)].add(step)
            self._deferred[step].update(x for x in self._readers[value.owner] if x in self._deferred)
        if len(self._deferred) >= _MOST_STEPS:
            self._flush(self._deferred)

    def _flush(self, needed: Iterable[Step]) -> None:
        taken, waiting = set(), list(needed)
        while waiting:
            if (step := waiting.pop()) in self._deferred:
                taken.add(step)
                waiting += self._deferred.pop(step)
        self._done |= taken
        by_device = collections.defaultdict(list)
        for step in sorted(taken, key=lambda each: each.number):
            by_device[next(step.tensors).device].append(step)
        for steps in by_device.values():
            self._emit(steps)

    def _emit(self, steps: list[Step]) -> None:
        members = set(steps)
        made = [each for step in steps for each in step.made]
        outputs = [each for each in made if not self._done.issuperset(self._readers[each])]
        sources, views = self._sources(each for step in steps for each in step.operands)
        inputs = [each for each in sources if each.step not in members]
        self._refuse_masks(each.example for each in (*inputs, *outputs))
        if not self._everything:
            stored = [
                x for x in steps if (y := costs.large_product(x)) and not costs.keeps_product(y, outputs)
            ]
            for step in stored:
                _give_back(step, _SLOWER)
            if stored:
                raise _Again
        has_work = inputs and outputs and not all(each.copied for each in steps)
        if has_work and (self._everything or costs.is_faster(steps, inputs, outputs)):
            ordered = sorted([*steps, *views], key=lambda each: each.number)
            region = Region(self._graph, ordered, inputs, outputs)
            if not self._emitter.symbols.keys() >= set(region.symbols):
                raise Unsupported("one of its sizes is not an input of the graph")
            self._regions.append(region)
            self._emitter.set_grad_enabled(any(each.grad_enabled for each in steps))
            self._emitter.call(region.entry(), [*inputs, *region.symbols], outputs)
            return
        self._refuse_masks(each for step in steps for each in step.tensors)
        for step in steps:
            if step.copied:
                self._emitter.located[step.result] = self._emitter.value(step.copied)
            else:
                self._left[step] = _SLOWER
                self._emitter.step(step)

    def _refuse_masks(self, tensors: Iterable[torch.Tensor]) -> None:
        """What a mask selects exists in no kernel. If these need it in memory, PyTorch does all its work."""
        masks = self._graph.masks

        def counts(tensors: Iterable[torch.Tensor]) -> set[object]:
            return symbols_in(n for each in tensors for n in each.shape) & masks.keys()

        if masks and (escaping := counts(tensors)):
            for step in self._graph.steps:
                if counts(step.tensors) & escaping:
                    _give_back(step, "the elements that a mask selects are needed in memory")
            for count in escaping:
                del masks[count]
            raise _Again
