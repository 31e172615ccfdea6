"""A loss and its gradient in the first argument, as each framework's users would compute them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def torch_step(loss: Callable[..., Any], *arrays: np.ndarray, compiled: bool) -> Callable[[], Any]:
    import torch

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)
    first, *others = map(torch.from_numpy, arrays)
    first.requires_grad_()

    def step() -> Any:
        value = loss(first, *others)
        return value.detach(), torch.autograd.grad(value, first)[0]

    return step


def jax_step(loss: Callable[..., Any], *arrays: np.ndarray) -> Callable[[], Any]:
    import jax

    step = jax.jit(jax.value_and_grad(loss))
    on_device = [jax.numpy.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(step(*on_device))
