"""``explain``: what the back end compiles of a function, what it leaves to PyTorch, and why."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tedsl.torch.backend import costs, plan_for, runner
from tedsl.torch.backend.partition import Plan
from tedsl.torch.backend.steps import Kind, Step, Value


class Left(NamedTuple):
    call: str
    reason: str
    line: str


@dataclass(frozen=True)
class Explanation:
    result: Any
    """What the function returned."""
    graphs: int
    """How many graphs Dynamo made. Python runs the code between them."""
    kernels: list[list[str]]
    """The calls in each kernel."""
    left: list[Left]
    share: float
    """Of the bytes that PyTorch's forward pass would move in those graphs, the share now in kernels."""

    def __str__(self) -> str:
        lines = [f"graphs: {self.graphs}, kernels: {len(self.kernels)}, work in kernels: {self.share:.0%}"]
        lines += [f"kernel: {_counted(each)}" for each in self.kernels]
        groups = collections.defaultdict(list)
        for each in self.left:
            groups[each.reason].append(each)
        for reason, calls in groups.items():
            where = f" (first at {calls[0].line})" if calls[0].line else ""
            lines.append(f"PyTorch: {_counted(each.call for each in calls)}{where}: {reason}")
        return "\n".join(lines)


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    compile_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Explanation:
    """Call ``fn`` once under the back end, and say what ran where.

    ``compile_options`` are keywords for ``torch.compile``, such as ``fullgraph`` or ``options``.
    """
    backend = Explainer()
    # Each call has a back end of its own, which Dynamo counts as a recompilation.
    with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
        compiled = torch.compile(fn, backend=backend, **{"dynamic": False, **(compile_options or {})})
        return backend.explanation(compiled(*args, **kwargs))


class Explainer:
    """The back end, with a record of the graphs that it was given."""

    def __init__(self) -> None:
        self._plans: list[tuple[Plan | str, torch.fx.GraphModule]] = []

    def __call__(self, module: Any, inputs: Any, mode: Any = None, options: Any = None) -> Any:
        plan = plan_for(module, options)
        self._plans.append((plan, module))
        return runner(plan, module)

    def explanation(self, result: Any = None) -> Explanation:
        kernels, left, ours, theirs = [], [], 0, 0
        for plan, module in self._plans:
            if isinstance(plan, str):
                left.append(Left("a whole graph", plan, ""))
                theirs += sum(map(_result_bytes, module.graph.nodes))
                continue
            reasons = dict(plan.left)
            for region in plan.regions:
                steps = [each for each in region.steps if each.kind is Kind.COMPUTE and not each.copied]
                if region.failure:
                    reasons |= dict.fromkeys(steps, f"its kernel failed ({region.failure})")
                else:
                    kernels.append([each.name for each in steps])
                    ours += sum(map(costs.traffic, steps))
            left += [Left(step.name, reason, _line(step)) for step, reason in reasons.items()]
            theirs += sum(costs.traffic(x) if x.operations else _result_bytes(x.node) for x in reasons)
        return Explanation(result, len(self._plans), kernels, left, ours / (ours + theirs) if ours else 0.0)


def _result_bytes(node: torch.fx.Node) -> int:
    """Estimate the traffic of a call that was not traced, from its operands and its results."""
    if node.op not in ("call_function", "call_method", "call_module"):
        return 0
    examples = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    return costs.size_in_bytes(Value(x) for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor))


def _line(step: Step) -> str:
    frames = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', step.node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""


def _counted(names: Iterable[str]) -> str:
    counts = collections.Counter(names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
