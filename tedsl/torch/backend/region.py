"""Some steps as one kernel, with their gradient. Whenever that cannot serve, PyTorch runs the same steps."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tedsl import ops
from tedsl.autodiff.controls import gradient_sources
from tedsl.autodiff.graphs import Table
from tedsl.driver.tracing import Graph, own_stages
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS
from tedsl.lang.declare import size_var
from tedsl.lang.graph import topological_order
from tedsl.torch._autograd import can_fuse, scale, untraced
from tedsl.torch._dispatch import is_eager
from tedsl.torch._formulas import Formula
from tedsl.torch.backend import costs, sizes
from tedsl.torch.backend.emit import Emitter
from tedsl.torch.backend.lowering import Lowering
from tedsl.torch.backend.steps import Kind, Step, TracedGraph, Value

_SMALL = 16
_SIZE_CLASS_BITS = 5
"""A kernel is scheduled for the sizes of one call, and serves those with a product within 32 times."""

Order = tuple[int, ...] | None


class _Declined(Exception):
    """The kernel could not be built, or has refused its inputs. Nothing has been changed."""


class Region:
    """Takes a tensor for each of ``inputs`` and then a number for each of ``symbols``."""

    def __init__(
        self, graph: TracedGraph, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self.steps, self.failure = steps, ""
        self._source, self._inputs, self._outputs = graph, inputs, outputs
        self.input_orders, self.output_orders = ([_order(x) for x in each] for each in (inputs, outputs))
        lowering = Lowering(graph.masks)
        placeholders = list(map(lowering.take, inputs, self.input_orders))
        for step in steps:
            lowering.run(step)
        results = [lowering.read(each) for each in outputs]
        results = [
            ops.transpose(x, by) if by else x for x, by in zip(results, self.output_orders, strict=True)
        ]
        self._checked = bool(lowering.checks)
        if self._checked:
            results.append(functools.reduce(ops.logical_and, map(ops.all, lowering.checks)))
        self._graph = Graph((*placeholders, *lowering.variables.values()), own_stages(results))
        self.sources = [_sources(each, placeholders) for each in results[: len(outputs)]]
        """For each output, the positions of the inputs that its gradient reaches."""
        numbers = [graph.results[node] for step in steps for node in step.node.all_input_nodes]
        parts = (part for each in numbers for part in (each if isinstance(each, tuple) else (each,)))
        others = sorted(sizes.symbols_in(parts) - lowering.variables.keys(), key=str)
        self.symbols = [*lowering.variables, *others]
        self._sizes = [k for k, each in enumerate(self._graph.inputs) if each in set(self._graph.sizes)]
        self._copied = [k for k, each in enumerate(inputs) if _may_change(each, graph, steps, inputs)]
        self._formulas: dict[int, Formula] = {}

    def entry(self) -> Callable[..., Sequence[torch.Tensor]]:
        def tedsl_region(*arguments: Any) -> Sequence[torch.Tensor]:
            return self(*arguments)

        return tedsl_region

    def __call__(self, *arguments: Any) -> Sequence[torch.Tensor]:
        tensors = arguments[: len(self._inputs)]
        if self.failure or not is_eager(tensors):
            return self.in_pytorch(arguments)
        try:
            if torch.is_grad_enabled():
                required = {k for k, each in enumerate(tensors) if each.requires_grad}
                if heads := tuple([k for k, each in enumerate(self.sources) if each & required]):
                    if any([each.is_inference() for each in tensors]):  # Autograd would not save it.
                        return self.in_pytorch(arguments)
                    wanted = self.reached(heads, required)
                    is_loss = len(heads) == 1 and not self._outputs[heads[0]].example.ndim
                    fuses = is_loss and can_fuse([tensors[k] for k in wanted])
                    if self._copied and not fuses:
                        arguments = tuple(
                            x.clone() if k in self._copied else x for k, x in enumerate(arguments)
                        )
                    return _Differentiable.apply((self, heads, wanted, fuses), *arguments)
            return self.forward(arguments)[0]
        except _Declined as problem:
            reason = str(problem)
        results = self.in_pytorch(arguments)  # If the inputs are at fault, this raises PyTorch's own error.
        self.failure = reason
        return results

    def reached(self, heads: Sequence[int], among: set[int]) -> tuple[int, ...]:
        return tuple(sorted(among.intersection(set().union(*[self.sources[k] for k in heads]))))

    def forward(
        self, arguments: Sequence[Any], loss: int | None = None, wanted: tuple[int, ...] = ()
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the outputs, and the ``wanted`` gradients of the one at ``loss``."""
        try:
            formula = self._formula(arguments)
            if loss is not None:
                formula = formula.derived(("with gradients", wanted, loss))
            results = formula.run(self._in_memory_order(arguments))
        except Exception as error:
            raise _Declined(f"{type(error).__name__}: {error}") from error
        count = len(self._outputs)
        if self._checked and not results[count]:
            raise _Declined("an operator's check of its values failed")
        gradients = _restored(results[count + self._checked :], [self.input_orders[k] for k in wanted])
        return _restored(results[:count], self.output_orders), gradients

    def backward(self, arguments: Sequence[Any], wanted: tuple[int, ...], upstream: dict[int, Any]) -> Any:
        """Compute the gradients from the inputs."""
        if not (self.failure or torch.is_grad_enabled()) and is_eager(list(upstream.values())):
            heads = [_permuted(each, self.output_orders[k]) for k, each in upstream.items()]
            try:
                formula = self._formula(arguments).derived(("pullback", wanted, tuple(upstream)))
                gradients = formula.run([*self._in_memory_order(arguments), *heads])
                return _restored(gradients, [self.input_orders[k] for k in wanted])
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}"
        builds_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through views of their own, so that no gradient passes from one input on to another.
            given = [each.view_as(each) if k in wanted else each for k, each in enumerate(arguments)]
            outputs = self.in_pytorch(given)
        return torch.autograd.grad(
            [outputs[k] for k in upstream],
            [given[k] for k in wanted],
            list(upstream.values()),
            create_graph=builds_graph,
            allow_unused=True,
        )

    def in_pytorch(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        autocast = self.steps[-1].autocast
        with torch.set_grad_enabled(torch.is_grad_enabled()), contextlib.ExitStack() as stack:
            for device in "cpu", "cuda":
                if device in autocast or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, autocast.get(device), device in autocast))
            return self._original(*arguments)

    @cached_property
    def _original(self) -> Callable[..., Sequence[torch.Tensor]]:
        emitter = Emitter(self._source, None)
        emitter.located = {x: emitter.graph.placeholder(f"tensor{k}") for k, x in enumerate(self._inputs)}
        emitter.symbols = {x: emitter.graph.placeholder(f"number{k}") for k, x in enumerate(self.symbols)}
        for step in self.steps:
            emitter.step(step)
        emitter.graph.output(tuple(map(emitter.value, self._outputs)))
        return emitter.module().forward

    def _in_memory_order(self, arguments: Sequence[Any]) -> list[Any]:
        numbers = arguments[len(self._inputs) : len(self._graph.inputs)]
        return [*map(_permuted, arguments, self.input_orders), *map(float, numbers)]

    def _formula(self, arguments: Sequence[Any]) -> Formula:
        size_class = math.prod([arguments[k] for k in self._sizes]).bit_length() // _SIZE_CLASS_BITS
        if size_class not in self._formulas:
            graph = _with_hints(self._graph, {k: arguments[k] for k in self._sizes})
            self._formulas[size_class] = Formula("region", graph)
        return self._formulas[size_class]


class _Differentiable(torch.autograd.Function):
    """A loss forms its gradients in the forward kernel, and hands them to the first backward pass."""

    @staticmethod
    def forward(context: Any, how: tuple[Region, Any, Any, bool], *arguments: Any) -> Any:
        region, heads, wanted, fuses = context.how = how
        outputs, gradients = region.forward(arguments, *((heads[0], wanted) if fuses else ()))
        context.gradients, count = gradients, len(region.input_orders)
        context.numbers = arguments[count:]
        context.save_for_backward(*arguments[:count])
        context.set_materialize_grads(False)
        if len(heads) < len(outputs):
            context.mark_non_differentiable(*[each for k, each in enumerate(outputs) if k not in heads])
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(context: Any, *given: Any) -> tuple[Any, ...]:
        region, heads, wanted, _ = context.how
        upstream = {k: given[k] for k in heads if given[k] is not None}
        gradients, context.gradients = context.gradients, None
        if not upstream:
            wanted = gradients = ()
        elif gradients and not torch.is_grad_enabled() and is_eager([given[heads[0]]]):
            scale(gradients, given[heads[0]])
        else:
            wanted = region.reached(list(upstream), set(wanted))
            gradients = region.backward([*context.saved_tensors, *context.numbers], wanted, upstream)
        results = [None] * len(context.needs_input_grad)
        for position, each in zip(wanted, gradients, strict=True):
            results[1 + position] = each
        return tuple(results)


def _may_change(value: Value, graph: TracedGraph, steps: Sequence[Step], inputs: Sequence[Value]) -> bool:
    """Whether to keep a copy of an input for the backward pass, where eager PyTorch may not need it.

    That is so if the graph goes on to write to it. A small constant, such as a running mean, may change too.
    """
    storage = value.example.untyped_storage()._cdata
    for step in graph.steps[steps[0].number :]:
        written = step.written or (step.operands if step.kind is Kind.BARRIER and step.reason else ())
        if any(
            x.example.layout is torch.strided and x.example.untyped_storage()._cdata == storage
            for x in written
        ):
            return True
    is_small = _SMALL * costs.elements(value) <= max(map(costs.elements, inputs))
    return is_small and not value.example.requires_grad


def _order(value: Value) -> Order:
    order = sizes.memory_order(value.example)
    return None if order == tuple(range(value.example.ndim)) else order


def _permuted(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor.permute(order) if order else tensor


def _restored(tensors: Sequence[torch.Tensor], orders: Sequence[Order]) -> list[torch.Tensor]:
    """Give results PyTorch's strides. Autograd would refuse a write to one that it knew for a view."""
    return [
        each.permute([order.index(axis) for axis in range(len(order))]).detach() if order else each
        for each, order in zip(tensors, orders, strict=True)
    ]


def _sources(output: Any, inputs: Sequence[Any]) -> set[int]:
    reached = set(topological_order([output.op], gradient_sources)) if output.dtype in FLOATS else set()
    return {k for k, each in enumerate(inputs) if each.op in reached}


def _with_hints(graph: Graph, hints: dict[int, int]) -> Graph:
    """Return a copy with size variables of its own, which carry the hints for these positions."""
    if not hints:
        return graph
    table = Table(graph)
    fresh: dict[Any, Any] = {}
    for position, hint in hints.items():
        old: Any = graph.inputs[position]
        fresh[table.number(old)] = new = size_var(old.name)
        vars(new)["hint"] = hint
    return table.rebuilt(fresh)
