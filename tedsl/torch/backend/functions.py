"""A custom ``autograd.Function`` stays a node of PyTorch's. Its passes are compiled like any other graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from tedsl.torch._autograd import untraced
from tedsl.torch.backend.partition import Plan
from tedsl.torch.backend.sizes import memory_order
from tedsl.torch.backend.steps import autocast_state


def compile_passes(plan: Plan, plan_for: Callable[[torch.fx.GraphModule], Plan | str]) -> None:
    """Replace the passes of the plan's custom functions, and add their regions to its own."""
    for step in [each for each in plan.left if each.name == "autograd_function_apply"]:
        del plan.left[step]
        for source in step.node.args[:2]:
            original = plan.module.get_submodule(source.target)
            with torch.no_grad(), contextlib.ExitStack() as stack:
                for device, dtype in step.autocast.items():
                    stack.enter_context(torch.autocast(device, dtype))
                inner, autocast = plan_for(original), autocast_state()
            if isinstance(inner, str):
                plan.left[step] = inner
                continue
            plan.left |= inner.left
            if inner.regions:
                plan.regions += inner.regions
                plan.module.add_submodule(
                    source.target, _replacement(original, inner.module.forward, autocast)
                )


def _replacement(
    original: torch.fx.GraphModule, compiled: Callable[..., Any], autocast: dict[str, torch.dtype]
) -> torch.fx.GraphModule:
    """No guard of Dynamo's covers a backward pass: neither its modes, nor the strides of its gradients."""
    inputs = original.graph.find_nodes(op="placeholder")
    examples = [each.meta.get("example_value") for each in inputs]
    contiguous = [isinstance(x, torch.Tensor) and memory_order(x) == tuple(range(x.ndim)) for x in examples]

    @untraced
    def one_pass(*args: Any) -> Any:
        if torch.is_grad_enabled() or autocast_state() != autocast:
            return original(*args)
        return compiled(
            *[x.contiguous() if wanted else x for x, wanted in zip(args, contiguous, strict=True)]
        )

    graph = torch.fx.Graph()
    graph.output(graph.call_function(one_pass, tuple(graph.placeholder(each.name) for each in inputs)))
    return torch.fx.GraphModule({}, graph)
