"""What a mask on two indices discards is not computed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl as te
from tedsl import ops
from tedsl.ir.expr import TRUE
from tedsl.lang.evaluate import evaluate
from tedsl.lang.graph import topological_order
from tedsl.rewrite import REWRITES

STEPS = 150
MASKS = {
    "causal": lambda i, j: i >= j,
    "band": lambda i, j: (i - j < 20) & (j - i < 20),
    "blocks": lambda i, j: i // 8 >= j // 8,
    "a first row with nothing in it": lambda i, j: i > j,
}


def attention(xp, mask, q, k, v):
    scores = xp.where(mask(xp.arange(STEPS)[:, None], xp.arange(STEPS)), q @ k.T, -math.inf)
    weights = xp.exp(scores - scores.max(1, keepdims=True))
    return (weights / weights.sum(1, keepdims=True)) @ v


@pytest.mark.parametrize(
    "name", [name if name == "causal" else pytest.param(name, marks=pytest.mark.slow) for name in MASKS]
)
def test_masked_attention_gives_numpys_result(name):
    arrays = np.random.default_rng(0).standard_normal((3, STEPS, 16), "float32")
    with np.errstate(invalid="ignore"):
        expected = attention(np, MASKS[name], *arrays)
    assert_allclose(te.jit(lambda *x: attention(ops, MASKS[name], *x))(*arrays), expected, atol=2e-5)


def test_every_product_of_causal_attention_and_of_its_gradients_is_masked():
    inputs = [te.placeholder((STEPS, 4), "float64") for _ in range(3)]
    outputs = te.grad(lambda *x: (attention(ops, MASKS["causal"], *x) ** 2).sum(), (0, 1, 2))(*inputs)
    rewritten = REWRITES["masked_regions"](outputs)
    stages = [op for op in topological_order(each.op for each in rewritten) if op.expressions]
    products = [op for op in stages if op.reduction is not None and len(op.axis + op.reduce_axis) == 3]
    large = [op for op in products if math.prod(int(x.extent) for x in op.axis + op.reduce_axis) > STEPS**2]
    assert len(large) == 6 and all(op.reduction.where is not TRUE for op in large)
    values = dict(zip(inputs, np.random.default_rng(0).standard_normal((3, STEPS, 4)), strict=True))
    for found, expected in zip(evaluate(rewritten, values), evaluate(outputs, values), strict=True):
        assert_allclose(found, expected, atol=1e-10)


def test_a_sum_under_a_diagonal_stops_there():
    x, k = te.placeholder((256, 256), name="x"), te.reduce_axis((0, 256), "k")
    sums = te.compute((256,), lambda i: te.sum(x[i, k], axis=k, where=k <= i), name="sums")
    s = te.create_schedule(sums)
    s[sums].vectorize(s[sums].split(k, 16)[1])
    assert "i // 16 + 1" in str(te.lower(s, [x, sums]))
    values = np.ones((256, 256), "float32")
    assert_allclose(te.build(s, [x, sums])(values), np.arange(1, 257))
