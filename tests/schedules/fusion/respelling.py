"""Random losses of a large intermediate, each of which can be spelled in many ways."""

import random
from typing import NamedTuple

import numpy as np
import torch

import tedsl as te
from tedsl import ops


class Sizes(NamedTuple):
    batch: object
    steps: object
    width: object
    classes: object


class Loss(NamedTuple):
    """What is computed. Its arguments have one step more than it uses."""

    first: int
    scores: str
    squash: str
    statistic: str
    columns: str
    total: str

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        return cls(
            pick([0, 1]),
            pick(["dot", "dot", "rectified", "distance"]),
            pick(["none", "scale", "bias", "cap"]),
            pick(["pick", "pick", "logsumexp", "max", "entropy", "squares", "average"]),
            pick(["none", "none", "none", "logsumexp", "max"]),
            pick(["mean", "mean", "sequences", "root", "clipped"]),
        )

    def value(self, X, spell, h, w, bias, ids, mask):
        scores = spell.scores(self, h, w)
        if self.squash != "none":
            scores = {
                "scale": lambda: scores * 1.5,
                "bias": lambda: scores + bias,
                "cap": lambda: 3 * X.tanh(scores / 3),
            }[self.squash]()
        scores = spell.detour(scores)
        ids, mask = spell.used(self, ids), spell.used(self, mask)
        rows = spell.by_rows(lambda scores, ids: self._of_row(X, scores, ids, w), scores, ids) * mask
        total = {
            "mean": lambda: rows.sum() / mask.sum(),
            "sequences": lambda: X.tanh(rows.sum(1) / 50).mean(),
            "root": lambda: X.sqrt((rows * rows).mean()),
            "clipped": lambda: X.minimum(X.exp(rows / 20), 1.1 * mask).sum(1).mean(),
        }[self.total]()
        if self.columns == "logsumexp":
            total = total + X.logsumexp(scores, (0, 1)).mean()
        elif self.columns == "max":
            total = total + _greatest(X, scores, (0, 1)).mean()
        return total + (bias * bias).mean()

    def _of_row(self, X, scores, ids, w):
        pick = ops.take_along_axis if X is ops else torch.take_along_dim
        return {
            "pick": lambda: pick(X.log_softmax(scores, -1), ids[..., None], -1)[..., 0],
            "logsumexp": lambda: X.logsumexp(scores, -1),
            "max": lambda: _greatest(X, scores, -1),
            "entropy": lambda: (X.softmax(scores, -1) * X.log_softmax(scores, -1)).sum(-1),
            "squares": lambda: (scores * scores).mean(-1),
            "average": lambda: X.tanh(X.softmax(scores, -1) @ w).sum(-1),
        }[self.statistic]()


def _greatest(X, x, axes):
    return ops.max(x, axes) if X is ops else x.amax(axes)


class Plain:
    """The spelling that PyTorch gets."""

    def used(self, loss, x):
        return x[:, 1:] if loss.first else x[:, :-1]

    def scores(self, loss, h, w):
        h = self.used(loss, h)
        if loss.scores == "distance":
            return -((h[:, :, None] - w) ** 2).sum(-1)
        return (h.relu() if loss.scores == "rectified" else h) @ w.T

    def detour(self, x):
        return x

    def by_rows(self, function, scores, ids):
        return function(scores, ids)


class Respelled(Plain):
    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def scores(self, loss, h, w):
        slices_first, is_flat = self.pick([False, True]), self.pick([False, True])
        h = self.detour(self.used(loss, h) if slices_first else h)
        rows = h.reshape(-1, h.shape[2]) if is_flat else h
        scores = self._pairs(loss, rows, w)
        scores = self.detour(scores.reshape(*h.shape[:2], w.shape[0]) if is_flat else scores)
        return scores if slices_first else self.used(loss, scores)

    def _pairs(self, loss, h, w):
        how = self.pick(["matmul", "transposed", "broadcast", "einsum", "compute"])
        k = te.reduce_axis((0, h.shape[-1]))
        shape = (*h.shape[:-1], w.shape[0])
        if loss.scores == "distance":
            if how == "compute":
                return -te.compute(shape, lambda *i: te.sum((h[(*i[:-1], k)] - w[i[-1], k]) ** 2, axis=k))
            return -((h[..., None, :] - w) ** 2).sum(-1)
        factor = (lambda x: te.max(x, 0)) if loss.scores == "rectified" else (lambda x: x)
        if how == "compute":
            return te.compute(shape, lambda *i: te.sum(factor(h[(*i[:-1], k)]) * w[i[-1], k], axis=k))
        h = ops.maximum(h, 0) if loss.scores == "rectified" else h
        return {
            "matmul": lambda: h @ w.T,
            "transposed": lambda: (w @ h.swapaxes(-1, -2)).swapaxes(-1, -2),
            "broadcast": lambda: (h[..., None, :] * w).sum(-1),
            "einsum": lambda: ops.einsum("...k,vk->...v", h, w),
        }[how]()

    def detour(self, x):
        return self.pick(
            [
                lambda: x,
                lambda: x,
                lambda: x.reshape(-1, x.shape[-1]).reshape(x.shape),
                lambda: x.reshape(-1).reshape(x.shape),
                lambda: x.swapaxes(0, -1).swapaxes(0, -1),
                lambda: x[None, ..., None][0, ..., 0],
            ]
        )()

    def by_rows(self, function, scores, ids):
        if self.pick([False, True]):
            return function(scores, ids)
        return function(scores.reshape(-1, scores.shape[-1]), ids.reshape(-1)).reshape(ids.shape)


def placeholders(sizes):
    batch, steps, width, classes = sizes
    return (
        te.placeholder((batch, steps, width), name="h"),
        te.placeholder((classes, width), name="w"),
        te.placeholder((classes,), name="bias"),
        te.placeholder((batch, steps), "int64", name="ids"),
        te.placeholder((batch, steps), name="mask"),
    )


def graph(loss, spelling, sizes):
    """Return the inputs, and the loss with its three gradients."""
    inputs = placeholders(sizes)
    value = loss.value(ops, Respelled(spelling), *inputs)
    return inputs, [value, *te.gradient(value, list(inputs[:3]))]


def arrays(sizes, seed):
    rng, (batch, steps, width, classes) = np.random.default_rng(seed), sizes
    h, w, bias = (rng.standard_normal(each) for each in ((batch, steps, width), (classes, width), classes))
    mask = rng.random((batch, steps)) < 0.8
    h, w, bias, mask = (each.astype("float32") for each in (h, w / width**0.5, bias, mask))
    return h, w, bias, rng.integers(0, classes, (batch, steps)), mask


def expected(loss, given):
    tensors = [
        torch.tensor(each).double() if each.dtype.kind == "f" else torch.tensor(each) for each in given
    ]
    value = loss.value(torch, Plain(), *(each.requires_grad_() for each in tensors[:3]), *tensors[3:])
    return [each.detach().numpy() for each in (value, *torch.autograd.grad(value, tensors[:3]))]
