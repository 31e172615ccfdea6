"""A traced graph, with its kernels and its derivatives of every order.

All of them come from the graph, and none from the function again, so a gradient belongs to its forward pass.
"""

from __future__ import annotations

import ast
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tedsl.autodiff.graphs import Table, from_json
from tedsl.driver import transforms
from tedsl.driver.calls import default_target
from tedsl.driver.program import Program
from tedsl.driver.self_check import build_trusted
from tedsl.driver.strided import StridedKernels, is_worth_it
from tedsl.driver.targets import resolve_target
from tedsl.driver.tracing import Graph
from tedsl.errors import TargetError
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Role, Var
from tedsl.lang.tensor import Tensor
from tedsl.runtime.arrays import host_view, output_wrapper
from tedsl.runtime.cpu.threads import notice_torch
from tedsl.runtime.kernel import Kernel

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The library's array-level losses, by name."""

Step = tuple[Any, ...]
"""The name of a transform and its options: how a formula came from another."""
_TRANSFORMS: dict[str, Callable[..., Graph]] = {
    "pullback": transforms.pullback,
    "with gradients": transforms.with_gradients,
    "batched": transforms.batched,
}
Builder = Callable[[Graph, bool], Kernel]
"""Compiles a graph, for a GPU or not."""


def allows_tf32() -> bool:
    """Whether PyTorch's own float32 products may use TF32, by any of its settings."""
    matmul = torch.backends.cuda.matmul
    # Once the newer setting has been used, reading the older one is an error.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else bool(precision == "tf32")


class Formula:
    """Takes a tensor or a float for each input of ``graph``, and returns some tensors."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        build: Builder | None = None,
        origin: tuple[Graph, tuple[Step, ...]] | None = None,
        memory_budget: int | None = None,
    ) -> None:
        self.name, self.graph, self._build = name, graph, build
        self._origin, self._memory_budget = origin or (graph, ()), memory_budget
        self.is_tensor = tuple(isinstance(each, Tensor) for each in graph.inputs)
        self._integers = [k for k, x in enumerate(graph.inputs) if isinstance(x, Var) and x.role is Role.SIZE]
        self._labels = [f"argument {x.name!r}" if isinstance(x, Tensor) else "" for x in graph.inputs]
        first, *others = graph.outputs
        self.is_loss = not others and not first.shape and first.dtype in FLOATS
        self._derived: dict[Step, Formula] = {}
        self._kernels: dict[tuple[bool, bool, bool], Kernel] = {}
        self._strided_kernels: dict[tuple[bool, bool, bool], StridedKernels] = {}

    def run(self, inputs: Sequence[Any], overwrites: bool = False) -> tuple[Any, ...]:
        """Launch the kernel. With ``overwrites``, a result may take the memory of the first input."""
        on_gpu = any([each.is_cuda for each in inputs if type(each) is not float])
        key = on_gpu, overwrites, on_gpu and not self._build and allows_tf32()
        if self._integers:
            inputs = [int(each) if k in self._integers else each for k, each in enumerate(inputs)]
        if any(map(is_worth_it, inputs)) and (own := self._strided(*key).prepare(inputs)):
            outputs = own()
            return outputs if type(outputs) is tuple else (outputs,)
        kernel = self._kernels.get(key) or self._kernels.setdefault(
            key, self._compile(self._graph(overwrites), on_gpu, key[2])
        )
        if on_gpu or overwrites:
            outputs = kernel(*inputs)
            return outputs if type(outputs) is tuple else (outputs,)
        # The kernel would make the views itself, but takes several times as long to find which it needs.
        notice_torch()
        to_torch: Any = output_wrapper(inputs)
        pairs = zip(inputs, self._labels, strict=True)
        outputs = kernel(*[host_view(each, label) if label else each for each, label in pairs])
        return tuple(map(to_torch, outputs)) if type(outputs) is tuple else (to_torch(outputs),)

    def _strided(self, on_gpu: bool, overwrites: bool, tf32: bool) -> StridedKernels:
        key = on_gpu, overwrites, tf32
        if key not in self._strided_kernels:
            build = functools.partial(self._compile, on_gpu=on_gpu, tf32=tf32)
            own = StridedKernels(self._graph(overwrites), not on_gpu, build)
            self._strided_kernels.setdefault(key, own)
        return self._strided_kernels[key]

    def _graph(self, overwrites: bool) -> Graph:
        return self.graph._replace(donated=self.graph.inputs[:1] if overwrites else ())  # type: ignore[arg-type]

    def _compile(self, graph: Graph, on_gpu: bool, tf32: bool = False) -> Kernel:
        if self._build:
            return self._build(graph, on_gpu)
        target = resolve_target(default_target(on_gpu) + " -tf32" * tf32)
        budget = self._memory_budget
        return build_trusted(
            Program(self.name, graph.inputs, graph.outputs, target, graph.donated, True, budget)
        )

    @cached_property
    def text(self) -> str:
        """What ``formula_from`` reads, in any process: the graph itself, and how this comes from it."""
        graph, steps = self._origin
        return f"{(self.name, steps, self._memory_budget)!r}\n{Table(graph).to_json()}"

    def derived(self, step: Step) -> Formula:
        if step not in self._derived:
            graph = _TRANSFORMS[step[0]](self.graph, *step[1:])
            origin = self._origin[0], (*self._origin[1], step)
            self._derived.setdefault(
                step, Formula(self.name, graph, self._build, origin, self._memory_budget)
            )
        return self._derived[step]


@functools.lru_cache(maxsize=256)
def formula_from(text: str) -> Formula:
    head, _, table = text.partition("\n")
    importlib.import_module("tedsl.driver.backward")  # Its class may be in the table.
    try:
        name, steps, budget = ast.literal_eval(head)
        if not steps:
            return Formula(name, from_json(table), memory_budget=budget)
    except (ValueError, SyntaxError) as error:
        raise TargetError("another version of tedsl wrote this graph; export or trace it again") from error
    return functools.reduce(Formula.derived, steps, formula_from(f"{(name, (), budget)!r}\n{table}"))
