"""Every loss, beside PyTorch's or its published formula, in groups that are compiled together."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F

from tedsl import nn
from tests.ops.harness import Case, fractions, integers, positive, signs, uniform


def cross_entropy(x, t, weights=None, reduction="mean", z_loss=0.0, softcap=None, **options):
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    loss = F.cross_entropy(x, t, weights, reduction=reduction, **options)
    if not z_loss:
        return loss
    squares = z_loss * x.logsumexp(1) ** 2
    return loss + (squares if t.is_floating_point() else squares[t != -100]).mean()


def focal(x, t, alpha=None, gamma=2.0):
    log_p = x.log_softmax(1)[t != -100].gather(1, t[t != -100, None])[:, 0]
    return (-(1 if alpha is None else alpha[t[t != -100]]) * (1 - log_p.exp()) ** gamma * log_p).mean()


def sigmoid_focal(x, y):
    p = x.sigmoid() * y + (1 - x.sigmoid()) * (1 - y)
    losses = F.binary_cross_entropy_with_logits(x, y, reduction="none")
    return ((0.25 * y + 0.75 * (1 - y)) * (1 - p) ** 2 * losses).mean()


def jensen_shannon(log_q, p, beta=0.5):
    log_m = (beta * p + (1 - beta) * log_q.exp()).log()
    return (beta * p * (p.log() - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)).mean()


def dice(p, y, squared=False):
    p, y, power = p.flatten(1), y.flatten(1), 1 + squared
    return (1 - (2 * (p * y).sum(1) + 1e-5) / ((p**power + y**power).sum(1) + 1e-5)).mean()


FORMULAS = {
    "softmax_cross_entropy": cross_entropy,
    "cross_entropy": lambda p, t: -(p.log() * t).sum() / len(p),
    "cross_entropy_with_logits": lambda p, t: -(p * t).sum() / len(p),
    "focal_loss": focal,
    "sigmoid_focal_loss": sigmoid_focal,
    "js_div": jensen_shannon,
    "dice_loss": dice,
}


def loss(name, *inputs, fixed=(), **options):
    """Arrays among the options become further inputs. PyTorch has no gradient in those at ``fixed``."""
    arrays = {key: value for key, value in options.items() if isinstance(value, np.ndarray)}

    def call(function, *tensors, **overrides):
        named = dict(zip(arrays, tensors[len(inputs) :], strict=True))
        return function(*tensors[: len(inputs)], **options | named | overrides)

    words = [name, *(key if key in arrays else f"{key}={value}" for key, value in options.items())]
    functions = (
        functools.partial(call, each) for each in (getattr(nn, name), FORMULAS.get(name) or getattr(F, name))
    )
    return Case(
        " ".join([*words, str(inputs[0].shape)]), *functions, (*inputs, *arrays.values()), fixed, options
    )


def elementwise_losses(*shape, **options):
    x, y, p, q, weight = (
        uniform(*shape),
        uniform(*shape),
        fractions(*shape),
        fractions(*shape),
        positive(*shape),
    )
    return [
        loss("binary_cross_entropy", p, q, **options),
        loss("binary_cross_entropy_with_logits", x, q, **options),
        loss("soft_margin_loss", x, signs(*shape).astype(float), fixed=(1,), **options),
        loss("kl_div", x, q, **options),
        loss("mse_loss", x, y, **options),
        loss("l1_loss", x, y, **options),
        loss("smooth_l1_loss", x, y, beta=0.7, **options),
        loss("huber_loss", x, y, delta=0.7, **options),
        loss("poisson_nll_loss", x, weight, **options),
        loss("gaussian_nll_loss", x, y, weight, **options),
        loss("margin_ranking_loss", x, y, signs(*shape), margin=0.3, **options),
        loss("hinge_embedding_loss", x, signs(*shape), margin=0.3, **options),
    ]


def class_losses(*shape, **options):
    axis = min(len(shape) - 1, 1)
    x, weights = uniform(*shape), positive(shape[axis])
    t = integers(*shape[:axis], *shape[axis + 1 :], high=shape[axis])
    t.flat[1:2] = -100
    return [
        loss("softmax_cross_entropy", x, t, **options),
        loss("softmax_cross_entropy", x, t, weights, fixed=(2,), label_smoothing=0.2, **options),
        loss("softmax_cross_entropy", x, fractions(*shape), weights, label_smoothing=0.2, **options),
        loss("nll_loss", x, t, weights, fixed=(2,), **options),
    ]


def vector_losses(*shape, **options):
    x, y, z, rows = uniform(*shape), uniform(*shape), uniform(*shape), shape[:-1]
    cases = [
        loss("multi_margin_loss", x, integers(*rows, high=shape[-1]), **options),
        loss("multilabel_margin_loss", x, integers(*shape, low=-1, high=shape[-1]), **options),
        loss("cosine_embedding_loss", x, y, signs(*rows), margin=-0.1, **options),
        loss("triplet_margin_loss", x, y, z, swap=True, **options),
        loss("triplet_margin_with_distance_loss", x, y, z, margin=0.5, **options),
        loss("multilabel_soft_margin_loss", x, fractions(*shape), **options),
    ]
    # For an empty batch, PyTorch's first two return uninitialised memory.
    return cases[2:] if 0 in shape else cases


X, Y, P, Q, W = uniform(5, 19), uniform(5, 19), fractions(5, 19), fractions(5, 19), positive(5, 19)
T, ROW = np.array([3, -100, 18, 0, 3]), positive(19)

GROUPS = {
    "classes": [
        *class_losses(5, 19),
        class_losses(3, 4, 2, 5)[1],
        loss("softmax_cross_entropy", X, T, z_loss=0.1, softcap=1.5),
        loss("cross_entropy", P, Q),
        loss("cross_entropy_with_logits", X, Q),
        loss("focal_loss", X, T, alpha=ROW, gamma=1.5),
    ],
    "elements": [
        *elementwise_losses(5, 19),
        loss("sigmoid_focal_loss", X, Q),
        loss("js_div", np.log(P), Q, beta=0.3),
        loss("dice_loss", P, Q),
    ],
    "vectors": [
        *vector_losses(5, 19),
        loss("layer_norm", X, normalized_shape=(19,), weight=ROW, bias=uniform(19)),
        loss("rms_norm", X, normalized_shape=(19,), weight=ROW, eps=1e-3),
        loss("normalize", X),
        loss("cosine_similarity", X, Y),
        loss("pairwise_distance", X, Y),
    ],
}
CASES = [each for group in GROUPS.values() for each in group]

OTHER_SHAPES = {
    f"{family.__name__} {shape} {reduction}": family(*shape, reduction=reduction)
    for family, shapes in [
        (elementwise_losses, [(), (0, 3), (2, 3, 5)]),
        (class_losses, [(7,), (0, 5), (3, 4, 2, 5), (4, 1)]),
        (vector_losses, [(7,), (0, 5)]),
    ]
    for shape in shapes
    for reduction in ("none", "sum", "mean")
}

OTHER_OPTIONS = [
    loss("softmax_cross_entropy", X, abs(T) % 19, ignore_index=3, label_smoothing=1.0),
    loss("softmax_cross_entropy", X, Q, z_loss=0.1, softcap=1.5),
    loss("focal_loss", X, T, gamma=0.0),
    loss("binary_cross_entropy", P, Q, ROW, fixed=(2,)),
    loss("binary_cross_entropy_with_logits", X, Q, W, pos_weight=ROW, fixed=(2, 3)),
    loss("multilabel_soft_margin_loss", X, Q, ROW),
    loss("kl_div", X, np.log(Q), log_target=True, reduction="batchmean"),
    loss("dice_loss", fractions(2, 3, 4), fractions(2, 3, 4), squared=True),
    loss("mse_loss", X, Y, weight=W),
    loss("mse_loss", X, Y, size_average=False),
    loss("l1_loss", X, Y, weight=W),
    loss("l1_loss", X, Y, reduce=False),
    loss("huber_loss", X, Y, weight=W),
    loss("smooth_l1_loss", X, Y, beta=0.0),
    loss("poisson_nll_loss", P, W, log_input=False, full=True, eps=0.01),
    loss("gaussian_nll_loss", X, Y, positive(5), full=True, eps=1.0),
    loss("gaussian_nll_loss", X, Y, var=0.5),
    loss("multi_margin_loss", X, abs(T) % 19, p=2, margin=0.5, weight=ROW, fixed=(2,)),
    *(loss("triplet_margin_loss", X, Y, P, p=p, eps=0.01) for p in (1.0, 3.0, math.inf)),
    loss("layer_norm", uniform(2, 3, 4), normalized_shape=(3, 4), eps=0.1),
    loss("pairwise_distance", X, ROW, p=1.5, keepdim=True),
]
