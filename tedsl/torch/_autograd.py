"""Formulas as nodes of PyTorch's autograd graph."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from tedsl.runtime.cuda.scale import scale_in_place
from tedsl.torch._dispatch import evaluate, is_eager, launch, merged, run
from tedsl.torch._formulas import Formula, formula_from

untraced = torch.compiler.disable
"""For backward passes. Inside a compiled training step, Dynamo would otherwise trace tedsl's own code."""


def apply(formula: Formula, inputs: Sequence[Any], overwrites: bool) -> Sequence[torch.Tensor]:
    """Return a formula's outputs. With ``overwrites``, the first input's gradient may take its memory."""
    wanted = _requiring_gradients(inputs) if torch.is_grad_enabled() else ()
    eager = is_eager(inputs)
    if not wanted and eager:
        return launch(formula, inputs)
    if torch._C._get_tracing_state():
        # torch.jit.trace compares its graph with one traced without gradients, and cannot save a Function.
        return run(formula, inputs)
    if eager:
        # Autograd saves no tensor from inference mode, since it could not see that one change.
        inputs = [
            each.clone() if type(each) is not float and each.is_inference() else each for each in inputs
        ]
    if not wanted or not formula.is_loss or not can_fuse([inputs[k] for k in wanted]):
        return Evaluate.apply(formula, *inputs)
    overwrites = overwrites and eager and wanted[0] == 0 and inputs[0].is_contiguous()
    fused = formula.derived(("with gradients", wanted))
    loss = Loss.apply((formula, wanted, fused, eager, overwrites), *inputs)
    if overwrites:
        # After autograd has noted the old version, so that whatever needs the old values raises.
        torch.autograd.graph.increment_version(inputs[0])
    return (loss,)


def _requiring_gradients(inputs: Sequence[Any]) -> tuple[int, ...]:
    return tuple([k for k, each in enumerate(inputs) if type(each) is not float and each.requires_grad])


def can_fuse(variables: Sequence[torch.Tensor]) -> bool:
    """Whether to form the gradients with the loss, before the upstream gradient is known."""
    return (
        # A loss scale is there to lift float16 gradients clear of underflow, so it cannot come after.
        torch.float16 not in [each.dtype for each in variables]
        # Checkpointing and offloading ask to keep nothing between the passes.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _save(context: Any, formula: Formula, inputs: Sequence[Any]) -> None:
    context.formula, context.scalars = formula, [each for each in inputs if type(each) is float]
    context.save_for_backward(*[each for each in inputs if type(each) is not float])


def _saved(context: Any) -> list[Any]:
    return merged(context.formula, context.saved_tensors, context.scalars)


def _pull_back(context: Any, needed: Sequence[bool], upstream: Sequence[Any]) -> list[Any]:
    """Return a gradient or None for each input, themselves differentiable."""
    wanted = tuple(k for k, needs in enumerate(needed) if needs)
    heads = {k: each for k, each in enumerate(upstream) if each is not None and each.is_floating_point()}
    if not heads or not wanted:
        return [None] * len(needed)
    formula = context.formula.derived(("pullback", wanted, tuple(heads)))
    inputs = [*_saved(context), *heads.values()]
    if torch.is_grad_enabled() or not is_eager(inputs):
        return _spread(Evaluate.apply(formula, *inputs), wanted, len(needed))
    return _spread(launch(formula, inputs), wanted, len(needed))


def _spread(values: Sequence[Any], positions: Sequence[int], count: int) -> list[Any]:
    spread = [None] * count
    for k, position in enumerate(positions):
        spread[position] = values[k]
    return spread


def scale(gradients: Sequence[torch.Tensor], upstream: torch.Tensor) -> None:
    """Multiply in place, unless ``upstream`` is 1. Only the GPU can look at its own without a wait."""
    if upstream.is_cuda and not upstream._is_zerotensor():  # Such a tensor has no memory to read.
        scale_in_place(gradients, upstream)
        torch.autograd.graph.increment_version(gradients)
    elif upstream.is_cuda or upstream.item() != 1:
        for each in gradients:
            each.mul_(upstream)


class Evaluate(torch.autograd.Function):
    """Any formula. The backward pass is another formula, of the inputs and the upstream gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Formula, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return run(formula, inputs)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        _save(context, inputs[0], inputs[1:])
        context.save_for_forward(*(each for each in inputs[1:] if type(each) is not float))
        context.outputs = [(each.shape, each.dtype) for each in outputs]
        context.set_materialize_grads(False)

    @staticmethod
    @untraced
    def backward(context: Any, *upstream: Any) -> tuple[Any, ...]:
        return None, *_pull_back(context, context.needs_input_grad[1:], upstream)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        """The pullback is linear in the upstream gradients, so its own pullback pushes tangents forward."""
        inputs = _saved(context)
        given = {k: each for k, each in enumerate(tangents) if each is not None}
        heads = tuple(k for k, (_, dtype) in enumerate(context.outputs) if dtype.is_floating_point)
        if not heads:
            return (None,) * len(context.outputs)
        device = context.saved_tensors[0].device
        zeros = [
            torch.zeros(context.outputs[k][0], dtype=context.outputs[k][1], device=device) for k in heads
        ]
        backward = context.formula.derived(("pullback", tuple(given), heads))
        upstream = tuple(range(len(inputs), len(inputs) + len(heads)))
        forward = backward.derived(("pullback", upstream, tuple(range(len(given)))))
        pushed = Evaluate.apply(forward, *inputs, *zeros, *given.values())
        return tuple(_spread(pushed, heads, len(context.outputs)))


# At each call, `apply` asks for the signature, which is slow to work out.
Evaluate.forward.__signature__ = inspect.signature(Evaluate.forward)  # type: ignore[attr-defined]


class Loss(torch.autograd.Function):
    """A formula whose one output has no axes: the same kernel forms its gradients.

    The first backward pass takes them over, so that they need no copy. A second one, or one that
    builds a graph, computes them from the inputs.
    """

    @staticmethod
    def forward(context: Any, how: tuple[Formula, tuple[int, ...], Formula, bool, bool], *inputs: Any) -> Any:
        """``how`` ends in the formula with its gradients, and whether the call is eager and overwrites."""
        formula, wanted, fused, eager, overwrites = how
        loss, *gradients = launch(fused, inputs, overwrites) if eager else run(fused, inputs)
        context.wanted, context.gradients = wanted, [each.detach() for each in gradients]
        _save(context, formula, inputs)
        return loss

    @staticmethod
    @untraced
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        needed = context.needs_input_grad[1:]
        gradients = vars(context).pop("gradients", None)
        if gradients is None or torch.is_grad_enabled():
            return None, *_pull_back(context, needed, [upstream])
        if not is_eager([upstream, *gradients]):
            gradients = [each * upstream for each in gradients]
        else:
            scale(gradients, upstream)
        return None, *_spread(gradients, context.wanted, len(needed))


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    formula = formula_from(inputs[0])
    _save(ctx, formula, merged(formula, *inputs[1:]))
    ctx.needed = [type(each) is not float and each.requires_grad for each in merged(formula, *inputs[1:])]


def _operator_backward(context: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(_pull_back(context, context.needed, upstream), context.formula.is_tensor, strict=True)
    # PyTorch takes an empty list of floats for one of tensors, and wants a list back for it.
    return None, [gradient for gradient, is_tensor in pairs if is_tensor], None if context.scalars else []


evaluate.register_autograd(_operator_backward, setup_context=_set_up_operator)
