"""Where a loss or its gradient has a limit at a zero or an infinity, that is the result."""

import math

import numpy as np
import pytest

from tedsl import nn, ops
from tests.rewrite.rewriting import assert_close, results

INF = math.inf


def unweighted(loss):
    return lambda x, t: loss(x, t, ops.array([0.0, 1.0], "float64"), "sum")


@pytest.mark.parametrize(
    ("loss", "arrays", "value", "gradient"),
    [
        (nn.binary_cross_entropy_with_logits, ([-INF, INF], [0.0, 1]), 0, [0, 0]),
        (nn.binary_cross_entropy_with_logits, ([-INF, INF], [1.0, 0]), INF, [-0.5, 0.5]),
        (nn.multilabel_soft_margin_loss, ([-INF, INF], [0.0, 1]), 0, [0, 0]),
        (nn.sigmoid_focal_loss, ([-INF, INF], [0.0, 1]), 0, [0, 0]),
        (nn.sigmoid_focal_loss, ([-INF, INF], [1.0, 0]), INF, [-0.125, 0.375]),
        (nn.focal_loss, ([[-INF, 0]], [0]), INF, [[-1, 1]]),
        (nn.poisson_nll_loss, ([-INF], [0.0]), 0, [0]),
        (nn.poisson_nll_loss, ([INF], [1.0]), INF, [INF]),
        (lambda x, y: nn.poisson_nll_loss(x, y, log_input=False, eps=0.0), ([0.0], [0.0]), 0, [1]),
        (unweighted(nn.softmax_cross_entropy), ([[-INF, 0]], [0]), 0, [[0, 0]]),
        (unweighted(nn.nll_loss), ([[-INF, 0]], [0]), 0, [[0, 0]]),
        (lambda x: ops.norm(x, -1), ([0.0, 0.0],), 0, [0, 0]),
        (lambda x: ops.atan2(1.0, x), ([INF],), 0, [0]),
        (lambda x: ops.power(INF, x), ([-1.0],), 0, [0]),
        (ops.logsumexp, ([-INF, -INF],), -INF, [0, 0]),
    ],
)
def test_a_limit_that_exists_is_not_nan(loss, arrays, value, gradient):
    assert_close(results(loss, list(map(np.array, arrays))), [value, gradient], 1e-12)
