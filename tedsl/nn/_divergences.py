"""Divergences between two distributions."""

from __future__ import annotations

from typing import Any

from tedsl import ops
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.expr import Expr
from tedsl.lang.broadcast import elementwise
from tedsl.lang.tensor import Tensor
from tedsl.nn._arguments import not_negative, option, paired
from tedsl.nn._reduction import chosen, reduced
from tedsl.ops._arguments import Scalar


def _reduced(terms: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "sum", "mean", "batchmean"):
        raise ShapeError(
            located(f"reduction must be 'none', 'sum', 'mean' or 'batchmean', not {reduction!r}")
        )
    if reduction == "batchmean":
        return reduced(terms, "mean", lambda: terms.shape[0] if terms.ndim else 1)
    return reduced(terms, reduction)


def _both_forms(value: Expr, is_log: bool) -> tuple[Expr, Expr]:
    """Return a probability and its logarithm, given either."""
    return (ops.exp(value), value) if is_log else (value, ops.log(value))


def _relative_entropy(p: Expr, log_p: Expr, log_q: Expr) -> Expr:
    return fold.select(p == 0, 0, p * (log_p - log_q))


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return ``target * (log(target) - input)``, from **log-probabilities**, with ``0 log 0 = 0``.

    ``target`` holds probabilities, or with ``log_target`` their logarithms. As in PyTorch, "mean" divides
    by the number of elements; "batchmean" divides by the first extent, and is the true divergence.
    """

    def term(log_q: Expr, target: Expr) -> Expr:
        log_q, target = fold.unify(log_q, target)
        return _relative_entropy(*_both_forms(target, log_target), log_q)

    terms = elementwise(term, *paired(input, target, "kl_div"), name="terms")
    return _reduced(terms, chosen(reduction, size_average, reduce))


def js_div(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False, beta: Scalar = 0.5
) -> Tensor:
    """Return ``beta * KL(P, M) + (1 - beta) * KL(Q, M)``, where ``M = beta * P + (1 - beta) * Q``.

    ``input`` holds the **log-probabilities** of ``Q``. ``target``, which is ``P``, and the reductions are
    as in ``kl_div``. The default ``beta`` gives the Jensen-Shannon divergence.
    """

    def term(input: Expr, target: Expr, beta: Any) -> Expr:
        given, (input, target) = target, fold.unify(input, target)
        (q, log_q), (p, log_p) = _both_forms(input, True), _both_forms(target, log_target)
        mixed = beta * p + (1 - beta) * q
        # Both shares may underflow while p or q does not; then so does the term.
        log_m = fold.select(mixed == 0, fold.select(p > q, log_p, log_q), ops.log(mixed))
        value = beta * _relative_entropy(p, log_p, log_m) + (1 - beta) * _relative_entropy(q, log_q, log_m)
        return value if log_target else not_negative(given, "the target of js_div", value)

    terms = elementwise(term, *paired(input, target, "js_div"), option(beta, "beta", 0, 1), name="terms")
    return _reduced(terms, reduction)
