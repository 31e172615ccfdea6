"""Segments, histograms and updates at indices, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tests.ops.harness import Case, compare, execute, integers, placeholders, run, uniform

X, IDS = uniform(11, 3), np.array([4, 0, 0, 2, 4, 4, 0, 2, 2, 0, 4])
TIES, COLUMNS = np.round(X), np.array([[2, 0]] * 11)


def reduced(x, ids, how, start):
    wide = ids[:, None].expand_as(x)
    return x.new_full((5, x.shape[1]), start).scatter_reduce(0, wide, x, how)


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def updates(name, key, values):
    return [
        Case(f"set {name}", lambda x, v: x.at[key].set(v), lambda x, v: assigned(x, key, v), (X, values)),
        Case(
            f"add {name}",
            lambda x, v: x.at[key].add(v),
            lambda x, v: assigned(x, key, x[key] + v),
            (X, values),
        ),
    ]


SEGMENTS = [
    Case("sum", lambda x, t: ops.segment_sum(x, t, 5), lambda x, t: reduced(x, t, "sum", 0), (X, IDS)),
    Case(
        "max", lambda x, t: ops.segment_max(x, t, 5), lambda x, t: reduced(x, t, "amax", -np.inf), (TIES, IDS)
    ),
    Case(
        "min", lambda x, t: ops.segment_min(x, t, 5), lambda x, t: reduced(x, t, "amin", np.inf), (TIES, IDS)
    ),
    Case(
        "none", lambda x, t: ops.segment_sum(x, t, 5), lambda x, t: reduced(x, t, "sum", 0), (X[:0], IDS[:0])
    ),
    Case("count", lambda t: ops.bincount(t, length=7), lambda t: t.bincount(minlength=7), (IDS,)),
    Case(
        "weights",
        lambda w, t: ops.bincount(t, w, 7),
        lambda w, t: w.new_zeros(7).index_add(0, t, w),
        (uniform(11), IDS),
    ),
    Case(
        "second derivative",
        lambda x, t: te.grad(lambda x: ops.sum(ops.segment_max(x * x, t, 5).clip(0) ** 2))(x),
        lambda x, t: torch.func.grad(lambda x: (reduced(x * x, t, "amax", -1).clip(0) ** 2).sum())(x),
        (X, IDS),
    ),
]
UPDATES = [
    Case("put", ops.put_along_axis, lambda x, t, v: x.scatter(1, t, v), (X, COLUMNS, uniform(11, 2))),
    Case(
        "add along",
        lambda x, t, v: ops.add_along_axis(x, t, v, 0),
        lambda x, t, v: x.scatter_add(0, t, v),
        (X, integers(20, 3, high=11), uniform(20, 3)),
    ),
    Case(
        "add at repeated rows",
        lambda x, t, v: x.at[t].add(v),
        lambda x, t, v: x.index_put((t,), v, accumulate=True),
        (X, IDS - 2, uniform(11, 3)),
    ),
    *updates("slices", (slice(1, 9, 3), slice(-1, None)), uniform(3, 1)),
    *updates("one row", -2, uniform(3)),
    *updates("rows", ([7, -1, 0], None), uniform(3)),
    *updates("points", ([[1], [5]], [2, 0]), uniform(2, 2)),
]


@pytest.mark.slow
@pytest.mark.parametrize("cases", [SEGMENTS, UPDATES], ids=["segments", "updates"])
def test_values_and_gradients_match_pytorch(cases, target):
    compare(cases, "float64", target)


@pytest.mark.parametrize("case", SEGMENTS + UPDATES[:3], ids=lambda case: case.name)
def test_values_and_gradients_match_pytorch_with_symbolic_shapes(case):
    compare([case], "float32", symbolic=True)


def test_half_types_are_accumulated_in_a_wider_one():
    compare([*SEGMENTS[:2], UPDATES[1]], "bfloat16")


@pytest.mark.slow
def test_kernels_take_symbolic_shapes(target):
    compare(SEGMENTS + UPDATES[:3], "float32", target, symbolic=True)


def test_a_backward_slice_is_set_as_in_numpy():
    expected = X.copy()
    expected[8:1:-3, ::-1] = X[0]
    for symbolic in False, True:
        np.testing.assert_array_equal(
            run(lambda x: x.at[8:1:-3, ::-1].set(x[0]), X, symbolic=symbolic), expected
        )


def test_the_last_of_several_values_wins_and_alone_gets_a_gradient(target):
    def both(values, x, places):
        return ops.stack([x.at[places].set(values), ops.put_along_axis(x, places, values)])

    result, slope = run(both, [1.0, 2, 3, 4], np.zeros(3), [2, 0, -1, 0], target=target, grad=True)
    assert result.tolist() == [[4, 0, 3]] * 2 and slope.tolist() == [0, 0, 2, 2]


def test_extremes_keep_nan_and_an_empty_segment_has_the_identity(target):
    ids = np.array([0, 0, 0, 1, 1, 2, 2, -1])
    real = [1, -np.nan, 2, -3, -2, -1, 5, 9]
    arrays = [np.array(real, dtype) for dtype in ("float32", "float64")]
    arrays += [np.array([1, 7, 2, -3, -2, -1, 5, 9], dtype) for dtype in ("int8", "int64")]
    *inputs, where = placeholders([*arrays, ids])
    outputs = [each(x, where, 4) for x in inputs for each in (ops.segment_max, ops.segment_min)]
    results = execute(outputs, dict(zip([*inputs, where], [*arrays, ids], strict=True)), target)
    np.testing.assert_array_equal(results[:4], [[np.nan, -2, 5, -np.inf], [np.nan, -3, -1, np.inf]] * 2)
    expected = [[7, -2, 5, -128], [1, -3, -1, 127], [7, -2, 5, -(2**63)], [1, -3, -1, 2**63 - 1]]
    assert [each.tolist() for each in results[4:]] == expected


def test_a_long_segment_is_accurate_and_the_same_on_any_number_of_threads():
    random = np.random.default_rng(0)
    x, ids = random.uniform(0, 1, 2**20).astype("float32"), random.integers(0, 3, 2**20)
    function, threads, results = te.jit(lambda x, t: ops.segment_sum(x, t, 3)), te.get_num_threads(), []
    for count in 1, 2, threads:
        te.set_num_threads(count)
        results.append(function(x, ids))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_allclose(results[0], np.bincount(ids, x), 1e-7)


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_value_outside_the_bins_is_reported_with_its_position(bad, target):
    with pytest.raises(
        te.BoundsError, match=rf"index {bad}, from 'x0'\[2\], .* 'bincount', whose extent is 4"
    ):
        run(lambda x: ops.bincount(x, length=4), [0, 3, bad], target=target)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x, t: ops.bincount(t), "give bincount a length="),
        (lambda x, t: ops.bincount(x, length=3), "must be integers"),
        (lambda x, t: ops.segment_sum(x.T, t, 3), "an id for each of the first rows"),
        (lambda x, t: ops.put_along_axis(x, t, 0), "match on every axis but 1"),
        (lambda x, t: x.at[t].set(x.T), r"does not broadcast to the \(2, 3\) places in 'x'"),
        (lambda x, t: t.at[0].set(0.5), "takes no floats"),
        (lambda x, t: x.at[2].set(0), "outside axis 0"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(te.TedslError, match=message):
        mistake(te.placeholder((2, 3), name="x"), te.placeholder((2,), "int64", "t"))


@pytest.mark.parametrize("n", [200_003, te.var("n")], ids=["known", "symbolic"])
def test_threads_share_a_long_scatter_into_a_small_table(n):
    x, ids = te.placeholder((n,), "int32", "x"), te.placeholder((n,), "int16", "ids")
    outputs = [ops.segment_sum(x, ids, 5), ops.segment_max(x, ids, 5)]
    schedule = te.auto_schedule(outputs)
    assert "parallel(" in str(te.lower(schedule, [x, ids, *outputs]))
    kernel = te.build(schedule, [x, ids, *outputs])
    values, labels = (
        integers(200_003, high=10**9).astype("int32"),
        integers(200_003, low=-1, high=5).astype("int16"),
    )
    groups = [values[labels == k].tolist() for k in range(5)]
    assert [each.tolist() for each in kernel(values, labels)] == [[*map(sum, groups)], [*map(max, groups)]]
    labels[-1] = 5
    with pytest.raises(te.BoundsError, match=r"'ids'\[200002\]"):
        kernel(values, labels)
