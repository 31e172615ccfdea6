import math

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl.lang import evaluate as module
from tedsl.lang.evaluate import evaluate
from tedsl.lang.scatter import scatter_add

DATA = np.random.default_rng(0).normal(size=(5, 7)).astype("float32")


def test_sizes_come_from_the_arrays_and_scalars_from_the_caller():
    n, c, scale = te.var("n"), te.var("c"), te.var("scale", "float64")
    x = te.placeholder((n, c))
    k = te.reduce_axis((1, c))
    y = te.compute((n,), lambda i: te.sum(x[i, k] * scale, axis=k) / c)
    result = evaluate(y, {x: DATA, scale: 0.5})
    assert result.dtype == "float32"
    np.testing.assert_allclose(result, DATA[:, 1:].sum(1) * 0.5 / 7, rtol=1e-5)


def test_large_domains_are_evaluated_in_parts(monkeypatch):
    monkeypatch.setattr(module, "_POINTS_AT_ONCE", 80)
    x = te.placeholder((5, 7))
    k = te.reduce_axis((0, 7))
    y = te.compute((5, 5), lambda i, j: te.sum(x[i, k] * x[j, k], axis=k))
    np.testing.assert_allclose(evaluate(y, {x: DATA}), DATA @ DATA.T, atol=1e-5)


def test_a_tuple_reducer_finds_the_position_of_the_maximum():
    argmax = te.comm_reducer(
        lambda a, b: tuple(te.if_then_else(a[1] >= b[1], p, q) for p, q in zip(a, b, strict=True)),
        lambda index, value: (-1, te.min_value(value)),
    )
    x = te.placeholder((5, 7))
    k = te.reduce_axis((0, 7))
    where, best = evaluate(te.compute((5,), lambda i: argmax((k, x[i, k]), axis=k)), {x: DATA})
    assert where.tolist() == DATA.argmax(1).tolist()
    assert best.tolist() == DATA.max(1).tolist()


def test_an_empty_reduction_gives_the_identity():
    x = te.placeholder((2, 0))
    k = te.reduce_axis((0, 0))
    y = te.compute((2,), lambda i: te.max(x[i, k], axis=k))
    assert evaluate(y, {x: np.zeros((2, 0))}).tolist() == [-math.inf] * 2


def test_only_a_bad_index_on_the_side_taken_is_reported():
    x, t = te.placeholder((3,), name="x"), te.placeholder((3,), "int64", "t")
    y = te.compute((3,), lambda i: te.if_then_else(t[i] != -100, x[t[i]], 0))
    assert evaluate(y, {x: [1, 2, 3], t: [2, -100, 0]}).tolist() == [3, 0, 1]
    with pytest.raises(te.BoundsError, match=r"t\[2\] gives the index 3, but axis 0 of 'x' has length 3"):
        evaluate(y, {x: [1, 2, 3], t: [2, -100, 3]})


def test_a_size_that_is_too_small_is_refused():
    x = te.placeholder((te.var("n"),), name="x")
    with pytest.raises(te.BoundsError, match="runs from 0 to 5"):
        evaluate(te.compute((6,), lambda i: x[i]), {x: np.ones(4)})


def test_halves_round_only_in_astype_and_in_results():
    x = te.placeholder((1,), "bfloat16")
    third = x / 3
    held, rounded, stored = evaluate(
        [third.astype("float32"), third.astype("float32").astype("bfloat16").astype("float32"), third],
        {x: [1]},
    )
    assert held[0] == np.float32(1 / 3)
    assert rounded[0] == stored[0] == ml_dtypes.bfloat16(1 / 3)
    assert stored.dtype == ml_dtypes.bfloat16
    assert evaluate(third, {x: [0.1]}, float64=True)[0] == 0.1 / 3


def test_a_float_saturates_when_it_becomes_an_integer():
    x = te.placeholder((5,))
    small, large = evaluate(
        [x.astype("int8"), x.astype("int64")], {x: [-1e30, -1.9, math.nan, 200, math.inf]}
    )
    assert small.tolist() == [-128, -1, 0, 127, 127]
    assert large.tolist() == [-(2**63), -1, 0, 200, 2**63 - 1]


def test_a_scatter_adds_colliding_points():
    x, t = te.placeholder((4,)), te.placeholder((4,), "int64")
    k = te.reduce_axis((0, 4))
    y = scatter_add((3,), [k], [t[k]], x[k], t[k] >= 0)
    assert evaluate(y, {x: [1, 2, 4, 8], t: [2, 0, 2, -1]}).tolist() == [2, 0, 5]
    with pytest.raises(te.BoundsError):
        evaluate(y, {x: [1, 2, 4, 8], t: [2, 0, 3, -1]})


def test_a_scan_with_two_stages_runs_step_by_step():
    x, state = te.placeholder((5, 7)), te.placeholder((5, 7))
    previous = te.compute((5, 7), lambda i, t: state[i, t - 1])
    update = te.compute((5, 7), lambda i, t: previous[i, t] + x[i, t])
    y = te.scan(te.compute((5, 1), lambda i, _: x[i, 0]), update, state, axis=1)
    np.testing.assert_array_equal(evaluate(y, {x: DATA}), DATA.cumsum(1))


def test_deep_and_shared_expressions_take_linear_time():
    x = te.placeholder((2,), "float64")

    def element(i):
        value = x[i]
        for _ in range(2000):
            value = te.if_then_else(value > 0, value + 1, value - 1)
        return value

    assert evaluate(te.compute((2,), element), {x: [1, -1]}).tolist() == [2001, -2001]


def test_missing_and_misshapen_inputs_are_named():
    x = te.placeholder((2,), name="x")
    with pytest.raises(te.ShapeError, match="no array was given for the placeholder 'x'"):
        evaluate(-x, {})
    with pytest.raises(te.ShapeError, match=r"'x' has shape \(2,\), but was given \(3,\)"):
        evaluate(-x, {x: np.ones(3)})
