"""Whether a region would run faster as a kernel than as PyTorch's calls.

Both sides are estimated from the calls that they make and the bytes that they move. That leaves out
arithmetic, so the operators that it dominates have rules of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tedsl.torch.backend.sizes import hint
from tedsl.torch.backend.steps import Operation, Step, Value

# Fixed costs, as the bytes that one core moves in that time. A microsecond is about 20,000.
_PYTORCH_CALL = 30_000
_KERNEL_CALL = 400_000
_MARGIN = 0.8
"""A kernel must be expected to take at most this share of PyTorch's time."""
_LARGE_PRODUCT = 1 << 22
"""From this many multiplications, a product takes longer than the calls around it."""
_HUGE_PRODUCT_BYTES = 256 << 20
_FACTORS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_euclidean_dist": 0, "_cdist_forward": 0}


def elements(value: Value) -> int:
    return math.prod(map(hint, value.example.shape))


def size_in_bytes(values: Iterable[Value]) -> int:
    """An expanded tensor counts as the memory that it has."""
    return sum(
        each.example.element_size()
        * math.prod(
            hint(n) for n, step in zip(each.example.shape, each.example.stride(), strict=True) if hint(step)
        )
        for each in values
    )


def traffic(step: Step) -> int:
    """Return the bytes that PyTorch's forward pass moves."""
    return sum(size_in_bytes([*each.operands, *each.results]) for each in _computing(step))


def _computing(step: Step) -> list[Operation]:
    return [each for each in step.operations if each.results and (each.in_place or not each.results[0].view)]


def large_product(step: Step) -> Value | None:
    """Return the result of the step's matrix product, if it has a large one."""
    for operation in step.operations:
        factor = _FACTORS.get(operation.name.partition(".")[0])
        if factor is not None:
            depth, result = hint(operation.args[factor].example.shape[-1]), operation.results[0]
            if depth * elements(result) >= _LARGE_PRODUCT:
                return result
    return None


def is_dense_layer(step: Step) -> bool:
    """Whether the step is a large product, a convolution or attention: a layer of a model."""
    names = [each.name for each in step.operations]
    return bool(large_product(step)) or any("convolution" in x or "attention" in x for x in names)


def is_loss(outputs: Sequence[Value]) -> bool:
    """Whether the kernel can form the gradients along with the outputs."""
    differentiable = [each for each in outputs if each.example.requires_grad]
    return len(differentiable) == 1 and not differentiable[0].example.ndim


def keeps_product(product: Value, outputs: Sequence[Value]) -> bool:
    """A kernel multiplies no faster than PyTorch, so it gains only by never storing a huge product."""
    computed_once = is_loss(outputs) or not any(each.example.requires_grad for each in outputs)
    saved = size_in_bytes([product]) - 2 * size_in_bytes(outputs)
    return computed_once and product.example.is_cpu and saved >= _HUGE_PRODUCT_BYTES


def is_faster(steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    theirs = 0
    for step in [each for each in steps if not each.copied]:
        recorded = any(each.example.requires_grad for each in (*step.made, *step.written))
        # A backward pass reads the upstream gradient and the operands, and writes a gradient for each.
        theirs += (len(step.operations) * _PYTORCH_CALL + traffic(step)) * (3 if recorded else 1)
    ours = _KERNEL_CALL + size_in_bytes([*inputs, *outputs])
    # PyTorch would have worked in place on these, where a kernel must first touch new memory.
    ours += 2 * size_in_bytes(each for each in outputs if each.step and each.step.copied)
    if any(each.example.requires_grad for each in outputs):
        gradients = size_in_bytes(each for each in inputs if each.example.requires_grad)
        ours = ours + _KERNEL_CALL + gradients if is_loss(outputs) else 3 * ours + gradients
    return ours <= _MARGIN * theirs
