"""The operands that a half-precision product gets for a matrix unit."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as te
from tedsl import ops
from tedsl.ir.expr import TRUE
from tedsl.ir.walk import reads
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite.plain_products import plain_products
from tedsl.rewrite.round_factors import round_factors
from tests.autodiff.reference import operations


def factors(dtype="bfloat16", side=16):
    return [te.placeholder((side, side), dtype, name) for name in "ab"]


def values(seed):
    return np.random.default_rng(seed).standard_normal((16, 16)).astype(bfloat16)


def test_a_computed_bfloat16_factor_is_rounded_once_for_all_its_products():
    (a, b), x, y = factors(), values(0), values(1)
    third = a / 3
    outputs = round_factors([(third @ b).astype("float32"), (b @ third).astype("float32")])
    rounded = (x.astype("float32") / 3).astype(bfloat16).astype("float64")
    first, second = evaluate(outputs, {a: x, b: y})
    assert_allclose(first, rounded @ y.astype("float64"), atol=1e-5)
    assert_allclose(second, y.astype("float64") @ rounded, atol=1e-5)
    assert sum(op.name.endswith(".factor") for op in operations(outputs)) == 1


@pytest.mark.parametrize(
    ("dtype", "side", "formula"),
    [
        pytest.param("bfloat16", 16, lambda a, b: ops.maximum(a, 0) @ b, id="exact factors"),
        pytest.param("bfloat16", 15, lambda a, b: (a / 3) @ b, id="a small product"),
        pytest.param("float16", 16, lambda a, b: (a * 1e-9) @ b, id="float16, which would underflow"),
        pytest.param("float32", 16, lambda a, b: (a / 3) @ b, id="float32"),
        pytest.param("bfloat16", 16, lambda a, b: (a.astype("float32") / 3) @ b, id="widened by the user"),
    ],
)
def test_other_products_stay_as_they_are(dtype, side, formula):
    product = formula(*factors(dtype, side))
    assert round_factors([product])[0] is product


def test_a_mask_moves_into_both_factors_and_still_keeps_out_a_nan():
    (a, b), x, y = factors(), values(0), values(1)
    used, k = te.placeholder((16,), "bool"), te.reduce_axis((0, 16))
    product = te.compute((16, 16), lambda i, j: te.sum(a[k, i] * b[k, j], axis=k, where=used[k]))
    mask = np.arange(16) % 3 > 0
    (expected,) = evaluate([product], {a: x, b: y, used: mask})
    x[0], y[3] = np.nan, np.inf
    (plain,) = round_factors([product])
    assert plain.op.reduction.where is TRUE
    assert_array_equal(evaluate([plain], {a: x, b: y, used: mask})[0], expected)


def products(outputs):
    return [op.reduction for op in operations(outputs) if len(op.reads) == 2 and op.reduce_axis]


def test_a_mask_that_differs_between_results_hides_no_infinity_and_lets_in_no_dropped_one():
    (a, b), x, y = factors(), values(0), values(1)
    k = te.reduce_axis((0, 16))
    causal = te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k, where=k <= i))
    x[2, 9], y[12, 3] = np.nan, np.inf
    (plain,) = round_factors([causal])
    assert [each.where for each in products([plain])] == [TRUE]
    (expected,), (result,) = (evaluate([each], {a: x, b: y}) for each in (causal, plain))
    assert np.isfinite(expected[:12].astype("float32")).all()
    assert np.isinf(expected[12:, 3].astype("float32")).any()
    assert_array_equal(result.astype("float32"), expected.astype("float32"))


def test_on_tensor_cores_an_infinity_stays_in_its_column_and_other_columns_are_summed_once():
    (a, b), x, y = factors(), values(0), values(1)
    k, target = te.reduce_axis((0, 16)), "cuda -arch=sm_80 -emulate"
    causal = te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k, where=k <= i))
    x[13, 12], x[14, 12], y[12, 3], y[15, 7] = 0, 2, np.inf, np.nan
    result = te.build(te.auto_schedule(causal, target), [a, b, causal], target)(x, y).astype("float32")
    assert np.isnan(result[13, 3]) and result[14, 3] == np.inf
    assert_array_equal(result, evaluate(causal, {a: x, b: y}).astype("float32"))

    a, b = (te.placeholder((1024, 1024), "bfloat16") for _ in "ab")
    k = te.reduce_axis((0, 1024))
    causal = te.compute((1024, 1024), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k, where=k <= i))
    loops = str(te.lower(te.auto_schedule(causal, target), [a, b, causal], target=target))
    assert re.search(r"if .*not_finite.* != 0.0:\n *for k in range\(1024\)", loops)


@pytest.mark.parametrize(
    "where",
    [
        pytest.param(lambda i, k, used: used[i], id="a mask of rows"),
        pytest.param(lambda i, k, used: te.any(k < 8, k >= 8, used[i]), id="alternatives that cover all"),
        pytest.param(lambda i, k, used: te.if_then_else(k >= 1, used[k - 1], False), id="a guarded mask"),
    ],
)
def test_scalars_and_masks_leave_the_sum_and_no_value_changes(where):
    (a, b), used, k = factors(), te.placeholder((16,), "bool"), te.reduce_axis((0, 16))
    product = te.compute(
        (16, 16), lambda i, j: te.sum(a[i, k] * 0.5 * b[k, j], axis=k, where=where(i, k, used))
    )
    (plain,) = round_factors([product])
    ((condition, value),) = (each.operands for each in products([plain]))
    assert not reads([condition]) and value.operands == tuple(reads([value]))
    given = {a: values(0), b: values(1), used: np.arange(16) % 3 > 0}
    given[b][4, 2] = np.nan
    assert_array_equal(*(evaluate([each], given)[0].astype("float32") for each in (plain, product)))


@pytest.mark.parametrize(
    ("side", "causal", "changes"), [(1024, False, True), (1024, True, False), (64, False, False)]
)
def test_a_float32_product_is_made_plain_only_if_it_is_large_and_that_is_exact(side, causal, changes):
    (a, b), used, k = factors("float32", side), te.placeholder((side,), "bool"), te.reduce_axis((0, side))
    product = te.compute(
        a.shape, lambda i, j: te.sum(a[k, i] * b[k, j], axis=k, where=k <= i if causal else used[k])
    )
    assert (plain_products([product])[0].op.reduction.where is TRUE) == changes
