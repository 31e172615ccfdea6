"""What the GPU benchmarks run: each loss as tedsl and its peers spell it, with its inputs."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import tedsl.torch
from benchmarks import data, losses
from tedsl import nn, ops

DTYPES = ("bfloat16", "float32")
CROSS_ENTROPY_SHAPES = ((262144, 1000), (32768, 32000), (16384, 50257), (8192, 128256), (2048, 262144))
LOSS_SHAPE = (8192, 32000)


class Case(NamedTuple):
    name: str
    dtype: str
    formula: Callable[..., Any]
    """On tedsl's tensors."""
    in_torch: Callable[..., Any]
    inputs: Sequence[tuple[tuple[int, ...], float | int]]
    """Each one's shape, with the deviation of its values, or for labels the number of classes."""
    wanted: tuple[int, ...] = (0,)
    """The inputs that get a gradient."""
    by_rows: tuple[int, ...] = (0, 1)
    """The inputs over whose first axis the result is a mean, so that a reference can take a few rows."""
    peers: Mapping[str, Callable[..., Any]] = {}

    def tensors(self, device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [
            torch.randint(spread, shape, device=device)
            if isinstance(spread, int)
            else torch.randn(shape, dtype=getattr(torch, self.dtype), device=device).mul_(spread)
            for shape, spread in self.inputs
        ]

    def functions(self) -> dict[str, Callable[..., Any]]:
        compiled = torch.compile(self.in_torch, dynamic=False)
        ours = tedsl.torch.op(self.formula)
        return {"tedsl": ours, "PyTorch": self.in_torch, "torch.compile": compiled, **self.peers}


def _liger(name: str, order: Sequence[int]) -> dict[str, Callable[..., Any]]:
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    loss = getattr(importlib.import_module("liger_kernel.transformers"), name)()
    return {"Liger": lambda *inputs: loss(*(inputs[k] for k in order))}


def cross_entropy(shape: tuple[int, int], dtype: str) -> Case:
    return Case(
        data.named(shape),
        dtype,
        lambda logits, labels: nn.softmax_cross_entropy(logits, labels),
        lambda logits, labels: functional.cross_entropy(logits, labels),
        [(shape, 3.0), (shape[:1], shape[1])],
        peers=_liger("LigerCrossEntropyLoss", (0, 1)),
    )


def user_loss(name: str, shape: tuple[int, int], dtype: str) -> Case:
    second = (shape[:1], shape[1]) if name in losses.WITH_LABELS else (shape, 3.0)
    return Case(name, dtype, losses.ours(name), losses.in_torch(name), [(shape, 3.0), second])


def linear_cross_entropy(rows: int, width: int, classes: int) -> Case:
    return Case(
        f"linear_cross_entropy, {data.named((rows, width, classes))}",
        "bfloat16",
        lambda hidden, weight, labels: nn.linear_cross_entropy(hidden, weight, labels),
        lambda hidden, weight, labels: functional.cross_entropy(hidden @ weight.T, labels),
        [((rows, width), 1.0), ((classes, width), width**-0.5), ((rows,), classes)],
        wanted=(0, 1),
        by_rows=(0, 2),
        peers=_liger("LigerFusedLinearCrossEntropyLoss", (1, 0, 2)),
    )


def _clip(xp: Any, images: Any, texts: Any) -> Any:
    scores = 10 * (images @ texts.T)
    matched = 10 * (images * texts).sum(1)
    return ((xp.logsumexp(scores, 0) + xp.logsumexp(scores, 1)) / 2 - matched).mean()


def _attention(xp: Any, queries: Any, keys: Any, values: Any) -> Any:
    weights = xp.softmax(queries @ keys.swapaxes(1, 2) / 8, 2)
    return ((weights @ values) ** 2).mean()


def _both(name: str, formula: Callable[..., Any], count: int, shape: tuple[int, ...], spread: float) -> Case:
    ours, theirs = functools.partial(formula, ops), functools.partial(formula, torch)
    inputs = [(shape, spread)] * count
    return Case(f"{name}, {data.named(shape)}", "bfloat16", ours, theirs, inputs, tuple(range(count)), ())


def suites(small: bool = False) -> dict[str, list[Case]]:
    """Return the cases by table. The ``small`` ones are for a rehearsal."""
    shapes = [(3, 1001)] if small else CROSS_ENTROPY_SHAPES
    layers = [(24, 16, 50)] if small else [(8192, 4096, 128256), (8192, 768, 50257)]
    return {
        "cross-entropy": [cross_entropy(shape, dtype) for dtype in DTYPES for shape in shapes],
        "losses": [
            user_loss(name, (4, 100) if small else LOSS_SHAPE, dtype)
            for dtype in DTYPES
            for name in losses.LOSSES
        ],
        "products": [
            *(linear_cross_entropy(*each) for each in layers),
            _both("CLIP", _clip, 2, (24, 16) if small else (16384, 512), 512**-0.5),
            _both("attention", _attention, 3, (2, 24, 16) if small else (32, 2048, 64), 1.0),
        ],
        "calls": [cross_entropy((8, 100), "float32")],
    }
