"""The ``tedsl`` back end of ``torch.compile``. See docs/torch-compile.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tedsl.errors import DTypeError
from tedsl.torch.backend.functions import compile_passes
from tedsl.torch.backend.partition import Plan, partition
from tedsl.torch.backend.steps import Unsupported
from tedsl.torch.backend.tracing import trace


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Return a function that does as Dynamo's graph, with tedsl's kernels wherever they are faster.

    ``mode`` names a setting of Inductor's, and has no effect here.
    """
    return runner(plan_for(module, options), module)


def runner(plan: Plan | str, module: torch.fx.GraphModule) -> Callable[..., Any]:
    return plan.module.forward if isinstance(plan, Plan) and plan.regions else module.forward


def plan_for(module: torch.fx.GraphModule, options: Mapping[str, Any] | None) -> Plan | str:
    """Return the plan, or why the whole graph stays with PyTorch."""
    options = dict(options or {})
    everything = bool(options.pop("everything", False))
    if options:
        raise DTypeError(f"the tedsl back end has one option, 'everything', but was given {list(options)}")
    try:
        plan = partition(trace(module), everything)
        compile_passes(plan, lambda inner: plan_for(inner, {"everything": everything}))
        return plan
    except Unsupported as problem:
        return str(problem)
    except Exception as error:
        return f"tedsl failed on it ({type(error).__name__}: {error})"
