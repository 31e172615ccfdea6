"""Formulas whose speed depends on the loop nest: the vector axis, the tiles and the packed operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import randn
from torch.nn import functional

import tedsl as te
from benchmarks.formulas import Case
from tedsl import nn, ops


def in_both(formula: Callable[..., Any], *arguments: Any, differentiated: tuple[int, ...] = ()) -> Case:
    """``formula`` takes the library first."""
    return Case(partial(formula, ops), partial(formula, torch), arguments, differentiated)


def inline_factor(n: int = 1024) -> Case:
    def ours(a: Any, b: Any) -> Any:
        k = te.reduce_axis((0, n))
        return te.compute((n, n), lambda i, j: te.sum(te.max(a[i, k], 0) * b[k, j], axis=k))

    return Case(ours, lambda a, b: a.relu() @ b, (randn(n, n), randn(n, n)))


def gram() -> Case:
    points = functional.normalize(randn(2048, 512), dim=-1)
    return in_both(lambda xp, z: xp.logsumexp(z @ z.T * 10, 1).mean(), points, differentiated=(0,))


def distances() -> Case:
    def ours(x: Any, y: Any) -> Any:
        return ops.exp(-((x[:, None] - y[None]) ** 2).sum(-1) / 64).mean()

    def theirs(x: Any, y: Any) -> Any:
        return (-((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T) / 64).exp().mean()

    return Case(ours, theirs, (randn(1024, 64), randn(1024, 64)), (0, 1))


def mixture_density(n: int = 16384, parts: int = 10, width: int = 8) -> Case:
    def loss(xp: Any, weight: Any, mean: Any, log_scale: Any, y: Any) -> Any:
        log_p = (-0.5 * ((y[:, None] - mean) * xp.exp(-log_scale)) ** 2 - log_scale).sum(-1)
        return -xp.logsumexp(xp.log_softmax(weight, 1) + log_p, 1).mean()

    arguments = randn(n, parts), randn(n, parts, width), 0.3 * randn(n, parts, width), randn(n, width)
    return in_both(loss, *arguments, differentiated=(0, 1, 2))


def convolution(channels: int, side: int, stride: int) -> Case:
    def ours(x: Any, w: Any, head: Any) -> Any:
        c, r, s = (te.reduce_axis((0, extent)) for extent in (channels, 3, 3))

        def padded(n: Any, y: Any, z: Any) -> Any:
            return te.if_then_else(te.all(y >= 0, y < side, z >= 0, z < side), x[n, c, y, z], 0.0)

        def element(n: Any, f: Any, y: Any, z: Any) -> Any:
            return te.sum(padded(n, y * stride + r - 1, z * stride + s - 1) * w[f, c, r, s], axis=[c, r, s])

        return (te.compute(head.shape, element) * head).sum()

    def theirs(x: Any, w: Any, head: Any) -> Any:
        return (functional.conv2d(x, w, None, stride, 1) * head).sum()

    head = randn(4, channels, side // stride, side // stride)
    return Case(ours, theirs, (randn(4, channels, side, side), randn(channels, channels, 3, 3), head), (0, 1))


def window() -> Case:
    def ours(x: Any, k: Any) -> Any:
        r, s = te.reduce_axis((0, 11)), te.reduce_axis((0, 11))
        shape = 4, 3, 246, 246
        blurred = te.compute(shape, lambda n, c, i, j: te.sum(x[n, c, i + r, j + s] * k[r, s], axis=[r, s]))
        return (blurred**2).mean()

    def theirs(x: Any, k: Any) -> Any:
        return (functional.conv2d(x, k.expand(3, 1, 11, 11), groups=3) ** 2).mean()

    return Case(ours, theirs, (randn(4, 3, 256, 256), randn(11, 11)), (0,))


def causal_attention(steps: int = 2048, heads: int = 8) -> Case:
    def ours(q: Any, k: Any, v: Any, head: Any) -> Any:
        visible = ops.arange(steps)[:, None] >= ops.arange(steps)
        scores = ops.where(visible, q @ k.swapaxes(-1, -2) / 8, -math.inf)
        return ((ops.softmax(scores, -1) @ v) * head).sum()

    def theirs(q: Any, k: Any, v: Any, head: Any) -> Any:
        return (functional.scaled_dot_product_attention(q, k, v, is_causal=True) * head).sum()

    return Case(ours, theirs, tuple(randn(4, 1, heads, steps, 64)), (0, 1, 2))


def mostly_ignored() -> Case:
    def theirs(h: Any, w: Any, labels: Any) -> Any:
        return functional.cross_entropy(h[labels >= 0] @ w.T, labels[labels >= 0])

    labels = torch.randint(32000, (2048,))
    labels[torch.rand(2048) < 0.75] = -100
    return Case(nn.linear_cross_entropy, theirs, (randn(2048, 256), randn(32000, 256) / 16, labels), (0, 1))


def product_in_scan(steps: int = 64, batch: int = 64, width: int = 256) -> Case:
    def ours(x: Any, w: Any) -> Any:
        k = te.reduce_axis((0, width))
        state = te.placeholder(x.shape)
        first = te.compute((1, batch, width), lambda _, i, j: te.tanh(x[0, i, j]))
        product = te.compute(x.shape, lambda t, i, j: te.sum(state[t - 1, i, k] * w[k, j], axis=k))
        return te.scan(
            first, te.compute(x.shape, lambda t, i, j: te.tanh(product[t, i, j] + x[t, i, j])), state
        )

    def theirs(x: Any, w: Any) -> Any:
        states = [x[0].tanh()]
        for step in x[1:]:
            states.append(torch.addmm(step, states[-1], w).tanh())
        return torch.stack(states)

    return Case(ours, theirs, (randn(steps, batch, width), randn(width, width) / width**0.5))


def few_rows(rows: int) -> Case:
    return in_both(lambda _, a, b: a @ b, randn(rows, 2048), randn(2048, 2048))


def min_plus(n: int = 512) -> Case:
    def theirs(a: Any, b: Any) -> Any:
        return torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(4)])

    return Case(lambda a, b: (a[:, :, None] + b).min(1), theirs, (randn(n, n), randn(n, n)))


def stencil(clamped: bool, side: int = 1024) -> Case:
    """The two do the same work, and differ only at the edges."""

    def ours(x: Any) -> Any:
        def at(i: Any, j: Any) -> Any:
            if not clamped:
                return x[i + 1, j + 1]
            return x[te.min(te.max(i, 0), side - 1), te.min(te.max(j, 0), side - 1)]

        def laplacian(i: Any, j: Any) -> Any:
            return at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1) - 4 * at(i, j)

        return te.compute((side, side), laplacian)

    def theirs(x: Any) -> Any:
        x = functional.pad(x[None], (1, 1, 1, 1), mode="replicate")[0] if clamped else x
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    return Case(ours, theirs, (randn(side, side) if clamped else randn(side + 2, side + 2),))


CASES: dict[str, Callable[[], Case]] = {
    "inline_factor": inline_factor,
    "gram": gram,
    "distances": distances,
    "mixture_density": mixture_density,
    "convolution.56": partial(convolution, 64, 56, 1),
    "convolution.56_stride_2": partial(convolution, 64, 56, 2),
    "convolution.7": partial(convolution, 512, 7, 1),
    "window": window,
    "causal_attention": causal_attention,
    "mostly_ignored": mostly_ignored,
    "product_in_scan": product_in_scan,
    "transposed_product": lambda: in_both(lambda _, a, b: a.T @ b, randn(1024, 1024), randn(1024, 1024)),
    **{f"rows.{rows}": partial(few_rows, rows) for rows in (1, 4, 8)},
    "min_plus": min_plus,
    "stencil": partial(stencil, False),
    "stencil.clamped": partial(stencil, True),
}
