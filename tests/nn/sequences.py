"""Sequence losses as their papers define them, in plain PyTorch loops, and cases to compare."""

import functools
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from tedsl import nn, ops
from tests.ops.harness import Case, integers, uniform


def transducer(logits, targets, frames, counts, blank=-1):
    losses = []
    for scores, labels, length, count in zip(logits, targets, frames, counts, strict=True):
        length, count = int(length), int(count)
        log_p, alpha = scores[:length, : count + 1].log_softmax(-1), {(0, 0): scores.new_zeros(())}
        for t, u in list(itertools.product(range(length), range(count + 1)))[1:]:
            ways = [alpha[t - 1, u] + log_p[t - 1, u, blank]] if t else []
            ways += [alpha[t, u - 1] + log_p[t, u - 1, labels[u - 1]]] if u else []
            alpha[t, u] = torch.stack(ways).logsumexp(0)
        losses.append(-alpha[length - 1, count] - log_p[length - 1, count, blank])
    return torch.stack(losses)


def chain(emissions, tags, transitions, lengths, first, last):
    """Sum over every labelling."""

    def score(x, path):
        moves = sum(transitions[a, b] for a, b in itertools.pairwise(path))
        return first[path[0]] + sum(x[t, tag] for t, tag in enumerate(path)) + moves + last[path[-1]]

    def loss(x, gold):
        paths = itertools.product(range(x.shape[1]), repeat=len(gold))
        return torch.stack([score(x, path) for path in paths]).logsumexp(0) - score(x, gold)

    rows = zip(emissions, tags.tolist(), lengths, strict=True)
    return torch.stack([loss(x, gold[:length]) if length else x.new_zeros(()) for x, gold, length in rows])


def warping(x, y, x_lengths, y_lengths, gamma):
    def cost(a, b):
        table = {(-1, -1): a.new_zeros(())}
        for i, j in itertools.product(range(len(a)), range(len(b))):
            before = [table[each] for each in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if each in table]
            table[i, j] = (a[i] - b[j]).square().sum() - gamma * (-torch.stack(before) / gamma).logsumexp(0)
        return table.get((len(a) - 1, len(b) - 1), a.new_tensor(math.inf))

    return torch.stack([cost(a[:n], b[:m]) for a, b, n, m in zip(x, y, x_lengths, y_lengths, strict=True)])


def ctc(name, logits, targets, frames, counts, **options):
    """From logits, since PyTorch's gradient is right only behind a log-softmax."""
    return Case(
        f"ctc {name}",
        lambda x, *rest: nn.ctc_loss(ops.log_softmax(x), *rest, **options),
        lambda x, *rest: F.ctc_loss(x.log_softmax(-1), *rest, **options),
        (logits, *(np.asarray(each, "int64") for each in (targets, frames, counts))),
    )


def rnnt(name, shape, frames, counts, **options):
    targets = integers(shape[0], shape[2] - 1, low=1, high=shape[3] - 1)
    return Case(
        f"rnnt {name}",
        functools.partial(nn.rnnt_loss, reduction="none", **options),
        functools.partial(transducer, **options),
        (uniform(*shape), targets, np.array(frames), np.array(counts)),
    )


def crf(name, shape, lengths, transitions=None):
    kinds = shape[2]
    tags = integers(*shape[:2], high=kinds) if transitions is None else np.zeros(shape[:2], "int64")
    transitions = uniform(kinds, kinds) if transitions is None else transitions
    inputs = uniform(*shape), tags, transitions, np.array(lengths), uniform(kinds), uniform(kinds)
    return Case(f"crf {name}", functools.partial(nn.crf_loss, reduction="none"), chain, inputs)


def dtw(name, x, y, x_lengths, y_lengths, gamma=0.7):
    return Case(
        f"soft-dtw {name}",
        lambda x, y, *lengths: nn.soft_dtw(x, y, gamma, *lengths, reduction="none"),
        functools.partial(warping, gamma=gamma),
        (x, y, np.array(x_lengths), np.array(y_lengths)),
    )


LABELS = [[1, 2, 2], [3, 3, 3], [4, 1, 9], [2, 4, 1]]
MAIN = [
    ctc("with repeats", uniform(7, 4, 5), LABELS, [7, 5, 6, 0], [3, 3, 2, 0]),
    rnnt("with lengths", (3, 5, 4, 6), [5, 1, 3], [3, 2, 0]),
    crf("with lengths", (4, 3, 9), [3, 0, 1, 2]),
    dtw("with lengths", uniform(3, 5, 2), uniform(3, 4, 2), [5, 1, 3], [4, 3, 1]),
]
EDGES = [
    ctc("impossible", uniform(4, 4, 5), LABELS, [4, 4, 1, 0], [3, 3, 2, 1], reduction="none"),
    ctc("zero_infinity", uniform(4, 4, 5), LABELS, [4, 4, 1, 0], [3, 3, 2, 1], zero_infinity=True),
    ctc("another blank", uniform(6, 2, 5), [[0, 1], [3, 0]], [6, 4], [2, 1], blank=4, reduction="sum"),
    ctc("in one row", uniform(3, 3, 5), [1, 2, 4, 3, 1, 2, 3, 4], [3, 2, 3], [2, 1, 5], zero_infinity=True),
    ctc("one sample", uniform(6, 5), [1, 2, 2], 6, 3, reduction="none"),
    ctc("no labels", uniform(3, 2, 5), np.zeros((2, 0)), [3, 2], [0, 0]),
    ctc("one frame", uniform(1, 1, 2), [[1]], [1], [1]),
    rnnt("blank first", (2, 3, 3, 4), [3, 2], [2, 1], blank=0),
    rnnt("one cell", (1, 1, 1, 3), [1], [0]),
    crf("one step of one tag", (1, 1, 1), [1]),
    crf("an unreachable tag", (2, 4, 3), [4, 3], np.where(np.arange(3) == 2, -np.inf, uniform(3, 3))),
    dtw("ties", np.zeros((1, 3, 1)), np.zeros((1, 3, 1)), [3], [3]),
    dtw("one point", uniform(1, 1, 1), uniform(1, 1, 1), [1], [1], gamma=0.01),
    dtw("an empty series", uniform(3, 2, 2), uniform(3, 3, 2), [0, 0, 2], [0, 2, 3]),
]
