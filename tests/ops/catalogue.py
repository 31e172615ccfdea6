"""Every operator, beside the same thing in PyTorch, in groups that are compiled together."""

import numpy as np
import torch
import torch.nn.functional as F

from tedsl import ops
from tests.ops.harness import Case, fractions, integers, positive, uniform

X, Y, ROW, CUBE = uniform(3, 19), uniform(3, 19), uniform(19), uniform(2, 3, 5)


def same(names, *inputs):
    return [Case(name, getattr(ops, name), getattr(torch, name), inputs) for name in names.split()]


def case(name, ours, theirs, *inputs):
    return Case(name, ours, theirs or ours, inputs)


def reduction(name, theirs, axis, keepdims=False):
    dim = (0, 1, 2) if axis is None else axis
    ours = getattr(ops, name)
    return case(
        f"{name} {axis}",
        lambda x: ours(x, axis, keepdims),
        lambda x: theirs(x, dim=dim, keepdim=keepdims),
        CUBE,
    )


GROUPS = {
    "arithmetic": [
        *same("add subtract multiply maximum minimum copysign atan2 logaddexp", X, ROW),
        *same("divide remainder fmod xlogy", X, positive(3, 1)),
        *same("negative square abs sign relu floor ceil trunc round", X),
        *same("less less_equal greater greater_equal not_equal", X, ROW),
        case("floor_divide", ops.floor_divide, lambda x, y: torch.floor(x / y), X, positive(19)),
        case("equal", ops.equal, torch.eq, X, np.where(Y > 0, X, Y)),
        case("power", ops.power, torch.pow, positive(3, 19), ROW),
        case("where", ops.where, torch.where, Y > 0, X, ROW),
        case(
            "clip", lambda x, high: ops.clip(x, -1, high), lambda x, y: x.clamp(min=-1).clamp(max=y), X, ROW
        ),
        case("numbers", lambda x: 0.1 - x**3 / 3 + 2.0**x, None, X),
    ],
    "functions": [
        *same("exp exp2 expm1 erf sigmoid sin cos atan sinh cosh tanh asinh isfinite isinf isnan", ROW),
        *same("log log1p log2 log10 sqrt rsqrt reciprocal", positive(19)),
        *same("tan asin acos atanh", fractions(19)),
        *same("acosh", 1 + positive(19)),
        case("softplus", ops.softplus, F.softplus, ROW),
        case("softplus beta", lambda x: ops.softplus(x, 3.0), lambda x: F.softplus(x, 3.0), ROW),
        case("log_sigmoid", ops.log_sigmoid, F.logsigmoid, ROW),
        *same("erfc", ROW),
        *same("lgamma", positive(19)),
        *same("erfinv logit", fractions(19)),
        *(case(name, getattr(ops, name), getattr(torch.special, name), ROW) for name in ("log_ndtr", "i0e")),
        case("logit eps", lambda x: ops.logit(x, 0.3), lambda x: x.logit(0.3), fractions(19)),
        case("silu", ops.silu, F.silu, ROW),
        case("gelu", ops.gelu, F.gelu, ROW),
        case("gelu tanh", lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), ROW),
        case(
            "nan_to_num",
            lambda x: ops.nan_to_num(x, 0.5, 2, -3),
            lambda x: x.nan_to_num(0.5, 2, -3),
            np.array([np.nan, np.inf, 0.25, -np.inf]),
        ),
    ],
    "reductions": [
        reduction("sum", torch.sum, (0, 2)),
        reduction("mean", torch.mean, None),
        reduction("prod", torch.prod, 1, True),
        reduction("max", torch.amax, -1),
        reduction("min", torch.amin, (1, 0), True),
        reduction("argmax", torch.argmax, 1),
        reduction("argmin", torch.argmin, -1, True),
        reduction("logsumexp", torch.logsumexp, (0, 2)),
        case("argmax flat", ops.argmax, torch.argmax, CUBE),
        case("any", lambda x: ops.any(x > 1, 1), lambda x: (x > 1).any(1), CUBE),
        case("all", lambda x: ops.all(x < 1, 1), lambda x: (x < 1).all(1), CUBE),
        case("var", lambda x: ops.var(x, 1), lambda x: x.var(1, correction=0), X),
        case("std", lambda x: ops.std(x, 0, ddof=1), lambda x: x.std(0), X),
        case("norm", lambda x: ops.norm(x, 3, 1), lambda x: x.norm(3, 1), X),
        case("softmax", ops.softmax, lambda x: x.softmax(-1), X),
        case("log_softmax", lambda x: ops.log_softmax(x, 1), lambda x: x.log_softmax(1), CUBE),
        case("cumsum", lambda x: x.cumsum(1), None, CUBE),
        case("cumprod", lambda x: x.cumprod(0), None, X),
    ],
    "shapes": [
        case("broadcast_to", lambda x: ops.broadcast_to(x, (2, *x.shape)), lambda x: x.expand(2, 19), ROW),
        case("broadcast_to_like", ops.broadcast_to_like, torch.Tensor.expand_as, uniform(3, 1), X),
        case("collapse_sum_to", lambda x: ops.collapse_sum_to(x, (1,)), lambda x: x.sum_to_size(1), X),
        case(
            "collapse_sum_like", ops.collapse_sum_like, lambda x, y: x.sum_to_size(3, 1), CUBE, uniform(3, 1)
        ),
        case("reshape merges", lambda x: x.reshape(-1, x.shape[2]), None, CUBE),
        case("reshape regroups", lambda x: x.reshape(x.shape[::-1]), None, CUBE),
        case("ravel", ops.ravel, torch.ravel, X),
        case("transpose", lambda x: ops.transpose(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0), CUBE),
        case("swapaxes", lambda x: x.swapaxes(0, -1), None, CUBE),
        case("moveaxis", lambda x: ops.moveaxis(x, 2, 0), lambda x: x.moveaxis(2, 0), CUBE),
        case("expand_dims", lambda x: ops.expand_dims(x, (0, -1)), lambda x: x[None, ..., None], X),
        case("squeeze", ops.squeeze, torch.squeeze, uniform(3, 1, 5)),
        case(
            "concatenate", lambda *x: ops.concatenate(x, 1), lambda *x: torch.cat(x, 1), X, uniform(3, 2), Y
        ),
        case("stack", lambda *x: ops.stack(x, 1), lambda *x: torch.stack(x, 1), X, Y),
        case("split", lambda x: ops.split(x, [2, 7], 1)[1], lambda x: x[:, 2:7], X),
        case(
            "pad",
            lambda x: ops.pad(x, [(0, 1), (2, 3)], constant_values=4),
            lambda x: F.pad(x, (2, 3, 0, 1), value=4),
            X,
        ),
        case(
            "pad reflect",
            lambda x: ops.pad(x, [(0, 0), (2, 3)], "reflect"),
            lambda x: F.pad(x, (2, 3), "reflect"),
            X,
        ),
        case("tile", lambda x: ops.tile(x, (2, 3)), lambda x: x.tile(2, 3), ROW),
        case("repeat", lambda x: ops.repeat(x, 2, 0), lambda x: x.repeat_interleave(2, 0), X),
        case("copy", ops.copy, torch.clone, X),
        case("flip", lambda x: ops.flip(x, 1), lambda x: x.flip(1), X),
        case("roll", lambda x: ops.roll(x, 4, 1), lambda x: x.roll(4, 1), X),
        case("slice", lambda x: x[1:, None, 2:-1:3], None, X),
        case("diagonal", lambda x: ops.diagonal(x, -1, 2, 1), lambda x: x.diagonal(-1, 2, 1), CUBE),
        case("diff", lambda x, y: ops.diff(x, 2, 0, y), lambda x, y: x.diff(2, 0, y), X, Y),
        case("cdist", ops.cdist, torch.cdist, CUBE, np.concatenate([CUBE[0], uniform(1, 5)])),
        case("cdist 1", lambda x, y: ops.cdist(x, y, 1), lambda x, y: torch.cdist(x, y, 1), X, Y),
        case("differences", lambda x: x[:, 1:] - x[:, :-1], None, X),
    ],
    "gathers": [
        case(
            "take", lambda x, t: ops.take(x, t, 1), lambda x, t: x[:, t], X, integers(2, 30, low=-19, high=19)
        ),
        case(
            "take_along_axis",
            lambda x, t: ops.take_along_axis(x, t, 1),
            lambda x, t: x.gather(1, t),
            X,
            integers(3, 30, high=19),
        ),
        case(
            "gather_nd",
            lambda x, t: ops.gather_nd(x, ops.stack([t, t])),
            lambda x, t: x[t, t],
            CUBE,
            integers(7, high=2),
        ),
        case(
            "index tensors", lambda x, s, t: x[s, :, t], None, CUBE, integers(4, high=2), integers(4, high=5)
        ),
        case(
            "one_hot",
            lambda x, t: x * ops.one_hot(t, x.shape[1], dtype=x.dtype),
            lambda x, t: x * F.one_hot(t, 19),
            X,
            integers(3, high=19),
        ),
        case(
            "sequence_mask",
            lambda x, t: ops.sequence_mask(x, t, 7, 1),
            lambda x, t: x.where(torch.arange(19) < t[:, None], 7),
            X,
            np.array([0, 4, 30]),
        ),
        *same("tril triu", CUBE),
        *same("zeros_like ones_like", X),
        case("full", lambda x: x * ops.full(x.shape, 0.1, x.dtype), lambda x: x * 0.1, X),
        case("arange", lambda x: x * ops.arange(x.shape[1]), lambda x: x * torch.arange(19), X),
        case("eye", lambda x: x * ops.eye(*x.shape, 1, x.dtype), lambda x: x.triu(1).tril(1), X),
        case("astype", lambda x: ops.astype(3 * x, "int32"), lambda x: (3 * x).int(), X),
        case("matmul", ops.matmul, torch.matmul, X, uniform(19, 5)),
        case("matmul batch", ops.matmul, torch.matmul, uniform(4, 1, 2, 3), CUBE),
        case("dot", ops.dot, lambda a, b: torch.tensordot(a, b, ([2], [1])), uniform(4, 2, 3), CUBE),
        case("dot vectors", ops.dot, torch.dot, ROW, ROW + 1),
        case("dot number", lambda x: ops.dot(0.1, x), lambda x: 0.1 * x, X),
        case("outer", ops.outer, lambda a, b: torch.outer(a.ravel(), b), CUBE, ROW),
        case("matmul vector", ops.matmul, torch.matmul, X, ROW),
        case(
            "einsum",
            lambda *x: ops.einsum("ij,bik,j->kb", *x),
            lambda *x: torch.einsum("ij,bik,j->kb", *x),
            X,
            CUBE,
            ROW,
        ),
        case("einsum trace", lambda x: ops.einsum("ii", x), torch.trace, uniform(5, 5)),
    ],
}
CASES = [each for group in GROUPS.values() for each in group]
