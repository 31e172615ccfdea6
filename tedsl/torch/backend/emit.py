"""Write steps and regions into a new FX graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node, Proxy
from torch.utils import _pytree as pytree

from tedsl.torch.backend import sizes
from tedsl.torch.backend.steps import Step, TracedGraph, Value, values_in


class Emitter:
    def __init__(self, source: TracedGraph, grad_enabled: bool | None) -> None:
        self.graph, self._source, self._grad_enabled = torch.fx.Graph(), source, grad_enabled
        self.located: dict[Value, Node] = {}
        self.symbols: dict[sympy.Symbol, Node] = {}
        self._copies: dict[Node, Node] = {}
        self._tracer = torch.fx.proxy.GraphAppendingTracer(self.graph)

    def step(self, step: Step) -> None:
        """Call PyTorch as the original graph did."""
        arguments = {each: self._argument(each) for each in step.node.all_input_nodes}
        if step.node.op not in ("placeholder", "get_attr"):
            self.set_grad_enabled(step.grad_enabled)
        copy = self._copies[step.node] = self.graph.node_copy(step.node, arguments.__getitem__)
        self._bind(step.result, copy)

    def call(self, function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Value]) -> None:
        """Call a region with values and symbols."""
        arguments = [self.value(each) if isinstance(each, Value) else self.symbols[each] for each in inputs]
        self._bind(outputs, self.graph.call_function(function, tuple(arguments)))

    def value(self, value: Value) -> Node:
        """A view is made only when it is first needed."""
        if value not in self.located and value.parent and value.step:
            self.step(value.step)
        return self.located[value]

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self._grad_enabled:
            self.graph.call_function(torch._C._set_grad_enabled, (enabled,))
        self._grad_enabled = enabled

    def module(self) -> torch.fx.GraphModule:
        return torch.fx.GraphModule(self._source.module, self.graph)

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, Value):
            self.located.setdefault(result, node)
        elif isinstance(result, sizes.SYMBOLIC) and sizes.expression(result).is_Symbol:
            self.symbols.setdefault(sizes.expression(result), node)
        elif isinstance(result, tuple | list | dict):
            for key, part in result.items() if isinstance(result, dict) else enumerate(result):
                if values_in(part):
                    self._bind(part, self.graph.call_function(operator.getitem, (node, key)))

    def _argument(self, node: Node) -> Any:
        result = self._source.results[node]
        if node in self._copies and not isinstance(result, Value):
            return self._copies[node]
        if values_in(result):
            return pytree.tree_map_only(Value, self.value, result)
        if isinstance(result, tuple):
            parts = tuple(map(self._number, result))
            return self.graph.call_function(torch.Size, (parts,)) if type(result) is torch.Size else parts
        return self._number(result)

    def _number(self, number: Any) -> Any:
        """Compute a size from the graph's symbols, so that no tensor is needed for its shape alone."""

        def function(target: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Proxy]:
            return lambda a, b: self._tracer.create_proxy("call_function", target, (a, b), {})

        if not isinstance(number, sizes.SYMBOLIC):
            return number
        found = sizes.evaluate(
            sizes.expression(number),
            lambda symbol: Proxy(self.symbols[symbol], self._tracer),
            function(min),
            function(max),
        )
        return found.node if isinstance(found, Proxy) else found
