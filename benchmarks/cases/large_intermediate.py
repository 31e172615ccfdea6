"""Losses whose plain form has a matrix of about 260 MB, in several spellings each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import randn

from benchmarks.cases.loop_nests import in_both
from benchmarks.formulas import Case
from tedsl import ops

SPELLINGS = ("sliced_logits", "sliced_states", "flat")


def _unit_rows(*shape: int) -> torch.Tensor:
    return torch.nn.functional.normalize(randn(*shape), dim=-1)


def _language_model(batch: int = 4, steps: int = 513) -> tuple[torch.Tensor, ...]:
    """Return hidden states, the output layer's weight, tokens, and a mask that hides each prompt."""
    mask = (torch.arange(steps) >= torch.randint(2, steps // 5, (batch, 1))).float()
    return randn(batch, steps, 128), randn(32000, 128) / 128**0.5, torch.randint(32000, (batch, steps)), mask


def _picked(X: Any, logits: Any, ids: Any) -> Any:
    pick = ops.take_along_axis if X is ops else torch.take_along_dim
    return pick(X.log_softmax(logits, -1), ids[..., None], -1)[..., 0]


def _log_probabilities(X: Any, h: Any, w: Any, ids: Any, spelling: str) -> Any:
    if spelling == "sliced_logits":
        return _picked(X, (h @ w.T)[:, :-1], ids[:, 1:])
    if spelling == "sliced_states":
        return _picked(X, h[:, :-1] @ w.T, ids[:, 1:])
    rows = h[:, :-1].reshape(-1, h.shape[2])
    return _picked(X, rows @ w.T, ids[:, 1:].reshape(-1)).reshape(h.shape[0], -1)


def next_token(spelling: str, **sizes: int) -> Case:
    def loss(X: Any, h: Any, w: Any, ids: Any, mask: Any) -> Any:
        return -(_log_probabilities(X, h, w, ids, spelling) * mask[:, 1:]).sum() / mask[:, 1:].sum()

    return in_both(loss, *_language_model(**sizes), differentiated=(0, 1))


def dpo(spelling: str) -> Case:
    def loss(X: Any, h: Any, w: Any, ids: Any, mask: Any, reference: Any) -> Any:
        reward = (_log_probabilities(X, h, w, ids, spelling) * mask[:, 1:]).sum(1) - reference
        return X.log1p(X.exp(-0.01 * (reward[:2] - reward[2:]))).mean()

    return in_both(loss, *_language_model(), randn(4), differentiated=(0, 1))


def _policy_loss(X: Any, log_p: Any, mask: Any, old: Any, advantage: Any) -> Any:
    ratio = X.exp(log_p - old)
    gain = X.minimum(ratio * advantage[:, None], X.clip(ratio, 0.8, 1.2) * advantage[:, None])
    return -((gain * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)).mean()


def grpo(from_logits: bool) -> Case:
    h, w, ids, mask = _language_model(batch=8, steps=257)
    rest = ids, mask, _log_probabilities(torch, h, w, ids, "flat") + 0.2 * randn(8, 256), randn(8)

    def of_states(X: Any, h: Any, w: Any, ids: Any, *rest: Any) -> Any:
        return _policy_loss(X, _log_probabilities(X, h, w, ids, "sliced_logits"), *rest)

    def of_logits(X: Any, logits: Any, ids: Any, *rest: Any) -> Any:
        return _policy_loss(X, _picked(X, logits[:, :-1], ids[:, 1:]), *rest)

    if from_logits:
        return in_both(of_logits, h @ w.T, *rest, differentiated=(0,))
    return in_both(of_states, h, w, *rest, differentiated=(0, 1))


def clip(pairs: int = 8192) -> Case:
    def loss(X: Any, a: Any, b: Any, scale: Any) -> Any:
        s, i = X.exp(scale) * (a @ b.T), X.arange(a.shape[0])
        return -(X.log_softmax(s, 1)[i, i].mean() + X.log_softmax(s, 0)[i, i].mean()) / 2

    return in_both(loss, *_unit_rows(2, pairs, 128), torch.tensor(2.6), differentiated=(0, 1, 2))


def chamfer(points: int = 4096) -> Case:
    def ours(x: Any, y: Any) -> Any:
        d = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
        return d.min(2).mean() + d.min(1).mean()

    def theirs(x: Any, y: Any) -> Any:
        d = torch.baddbmm((x * x).sum(-1)[:, :, None] + (y * y).sum(-1)[:, None], x, y.mT, alpha=-2)
        return d.min(2).values.mean() + d.min(1).values.mean()

    return Case(ours, theirs, (randn(4, points, 3), randn(4, points, 3)), (0, 1))


def product_by_broadcasting() -> Case:
    def ours(a: Any, b: Any) -> Any:
        return ops.logsumexp((a[:, None] * b[None]).sum(-1), 1).mean()

    arguments = _unit_rows(8192, 64), _unit_rows(8192, 64)
    return Case(ours, lambda a, b: (a @ b.T).logsumexp(1).mean(), arguments, (0, 1))


CASES: dict[str, Callable[[], Case]] = {
    **{f"next_token.{each}": functools.partial(next_token, each) for each in SPELLINGS},
    "next_token.short_sequences": functools.partial(next_token, "sliced_states", batch=64, steps=33),
    **{f"dpo.{each}": functools.partial(dpo, each) for each in SPELLINGS},
    "grpo.states": functools.partial(grpo, False),
    "grpo.logits": functools.partial(grpo, True),
    "clip": clip,
    "chamfer": chamfer,
    "product_by_broadcasting": product_by_broadcasting,
}
HUGE_CASES = {"clip.65536": functools.partial(clip, 65536)}
