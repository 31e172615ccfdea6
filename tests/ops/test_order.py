"""Sorting and searching, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.ir.dtypes import numpy_dtype
from tests.ops.harness import Case, compare, execute, placeholders, run

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]


def keys(dtype, *shape):
    """Return values of every size, with many ties, and for floats the special ones."""
    random = np.random.default_rng(sum(shape))
    if "float" not in dtype:
        wide = random.integers(-(2**63), 2**63, shape) >> random.integers(0, 64, shape)
        return wide % 2 == 0 if dtype == "bool" else wide.astype(dtype)
    values = np.where(random.random(shape) < 0.3, random.integers(-3, 3, shape), random.normal(size=shape))
    return np.where(random.random(shape) < 0.1, random.choice(SPECIAL, shape), values).astype(
        numpy_dtype(dtype)
    )


def order(x, axis=-1, descending=False):
    plain = x.astype("float64") if "float" in x.dtype.name else np.unique(x, return_inverse=True)[1]
    return torch.tensor(plain).argsort(dim=axis, descending=descending, stable=True).numpy()


def check_orders(arrays, target, symbolic=False, k=3):
    inputs = placeholders(arrays, {} if symbolic else None)
    outputs = [each for x in inputs for each in (ops.argsort(x), ops.top_k(x, k)[1])]
    results = execute(outputs, dict(zip(inputs, arrays, strict=True)), target)
    for x, rising, top in zip(arrays, results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(rising, order(x), f"{x.dtype} {x.shape}")
        np.testing.assert_array_equal(top, order(x, descending=True)[..., :k], f"{x.dtype} {x.shape}")


def test_a_sort_is_stable_and_counts_nan_as_the_greatest(target):
    check_orders([keys("float32", 2, 1100)], target)


@pytest.mark.slow
def test_short_rows_and_wide_keys_are_sorted(target):
    check_orders([keys("float32", 2, 3, 7), keys("float64", 1100)], target)


@pytest.mark.slow
def test_threads_share_a_long_row():
    check_orders([keys("float32", 2**17 + 3)], "llvm", k=5000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "bfloat16"]
)
def test_every_type_is_sorted(dtype, target):
    check_orders([keys(dtype, 2, 5), keys(dtype, 2, 1300)], target)


def test_the_evaluator_sorts_as_pytorch_does():
    check_orders([keys("float32", 4, 50), keys("uint64", 50), keys("bool", 9)], None)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_one_kernel_sorts_rows_of_any_length_and_picks_any_number(dtype, target):
    x, k = te.placeholder((te.var("rows"), te.var("n")), dtype, "x"), te.var("k")
    top = ops.top_k(x, k)[1]
    kernel = te.build(te.auto_schedule(top, target=target), [x, k, top], target)
    sizes = [
        (0, 5, 2),
        (2, 0, 0),
        (3, 1, 1),
        (70, 9, 9),
        (2, 97, 97),
        (2, 300, 7),
        (1, 1025, 0),
        (2, 2500, 1200),
    ]
    if target == "llvm":
        sizes += [(3, 5000, 5000), (2, 2**17 + 3, 2**17 + 3), (1, 2**17, 5000), (1, 2**17, 10)]
    for rows, length, count in sizes:
        array = keys(dtype, rows, length)
        np.testing.assert_array_equal(kernel(array, count), order(array, descending=True)[:, :count])
    if target == "llvm":
        shuffled = np.random.default_rng(0).permutation(2**17).astype(dtype)[None]  # Its runs are all alike.
        np.testing.assert_array_equal(kernel(shuffled, 2**17), np.argsort(-shuffled))
    same = np.zeros((2, 1500), dtype)
    assert kernel(same, 3).tolist() == [[0, 1, 2]] * 2
    with pytest.raises(te.ShapeError, match=r"'x' has shape .* no k elements"):
        kernel(same, 1501)


def stable(x, axis=-1, descending=False):
    return x.sort(dim=axis, descending=descending, stable=True)[0]


TIES = np.round(np.random.default_rng(0).normal(size=(4, 6, 5)) * 2) / 2
DISTINCT = np.random.default_rng(0).normal(size=(4, 6, 5))
CASES = [
    Case("sort", ops.sort, stable, (TIES,)),
    Case("descending", lambda x: ops.sort(x, 1, True), lambda x: stable(x, 1, True), (TIES,)),
    Case("flat", lambda x: ops.sort(x, None), lambda x: stable(x.ravel()), (TIES,)),
    Case("one", lambda x: ops.sort(x, 0), lambda x: stable(x, 0), (TIES[:1],)),
    Case("empty", ops.sort, stable, (TIES[..., :0],)),
    Case("top_k", lambda x: ops.top_k(x, 2, 0)[0], lambda x: x.topk(2, 0)[0], (DISTINCT,)),
    Case(
        "least",
        lambda x: ops.top_k(x, 2, largest=False)[1],
        lambda x: x.topk(2, largest=False)[1],
        (DISTINCT,),
    ),
    Case("median odd", lambda x: ops.median(x, -1), lambda x: x.median(-1)[0], (DISTINCT,)),
    Case("median even", lambda x: ops.median(x, 1, True), lambda x: x.quantile(0.5, 1, True), (DISTINCT,)),
    Case("median of all", ops.median, lambda x: x.quantile(0.5), (DISTINCT,)),
    Case(
        "second derivative",
        te.grad(lambda x: ops.sum(ops.sort(x * x) ** 2 * x)),
        torch.func.grad(lambda x: (stable(x * x) ** 2 * x).sum()),
        (DISTINCT,),
    ),
]


@pytest.mark.slow
def test_values_and_gradients_match_pytorch(target):
    compare(CASES, "float64", target)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients_match_pytorch_with_symbolic_shapes(case):
    compare([case], "float64", symbolic=True)


def test_a_median_is_nan_if_an_element_is_or_there_is_none():
    x = np.array([[1, np.nan, 0], [np.inf, 2, np.inf], [3e38, 3e38, 3e38]], "float32")
    np.testing.assert_array_equal(run(lambda x: ops.median(x, 1), x), np.float32([np.nan, np.inf, 3e38]))
    assert run(ops.median, x[2, :2]) == np.float32(3e38)
    assert np.isnan(run(ops.median, x[:0])) and np.isnan(run(ops.median, x[:0], symbolic=True))


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
def test_searchsorted_matches_numpy_with_ties_and_nan(symbolic, target):
    arrays = [np.sort(keys("float32", n)) for n in ((37,) if symbolic else (0, 1, 8, 37))]
    inputs = placeholders([*arrays, values := keys("float32", 3, 40)], {} if symbolic else None)
    outputs = [ops.searchsorted(a, inputs[-1], side) for a in inputs[:-1] for side in ("left", "right")]
    results = execute(outputs, dict(zip(inputs, [*arrays, values], strict=True)), target)
    expected = [np.searchsorted(a, values, side) for a in arrays for side in ("left", "right")]
    np.testing.assert_array_equal(results, expected)


def test_each_sorted_row_serves_one_row_of_values():
    a, values = np.sort(TIES), TIES[..., ::-2].copy()
    expected = torch.searchsorted(torch.tensor(a), torch.tensor(values))
    np.testing.assert_array_equal(run(ops.searchsorted, a, values), expected)
    assert run(lambda a: ops.searchsorted(a, 0.1, "right"), np.array([0.0, 0.1, 0.2])) == 2


def test_jit_tells_the_two_directions_apart():
    x = np.float32([2, 3, 1])
    both = te.jit(lambda x, descending: ops.argsort(x, descending=descending), static_argnames="descending")
    assert both(x, False).tolist() == [2, 0, 1] and both(x, True).tolist() == [1, 0, 2]


def test_a_sort_runs_under_a_schedule_written_by_hand():
    x = te.placeholder((2, 3), name="x")
    result = ops.sort(x)
    schedule = te.create_schedule(result)
    assert te.build(schedule, [x, result])(np.float32([[3, 1, 2], [0, -1, 5]])).tolist() == [
        [1, 2, 3],
        [-1, 0, 5],
    ]
    for name in "sort_order", "sort_order_keys":
        with pytest.raises(te.ScheduleError, match="sort"):
            schedule[name].compute_inline()
    with pytest.raises(te.ScheduleError, match="sort"):
        schedule["sort_order_keys"].compute_at(schedule[result], result.op.axis[0])
    schedule["sort_order"].compute_at(schedule[result], result.op.axis[0])
    row_by_row = te.build(schedule, [x, result])
    assert row_by_row(np.float32([[3, 1, 2], [0, -1, 5]])).tolist() == [[1, 2, 3], [-1, 0, 5]]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: ops.top_k(x, 4), r"'x' has shape \(2, 3\), so axis 1 has no 4 elements"),
        (lambda x: ops.top_k(x, -1), "at least 0"),
        (lambda x: ops.sort(x, 2), "axis 2 is out of range"),
        (lambda x: ops.sort(x, -1, "stable"), "True or False"),
        (lambda x: ops.sort(te.placeholder((2**31,))), r"fewer than 2\*\*31"),
        (lambda x: ops.searchsorted(x, x[0]), "equal on all axes but the last"),
        (lambda x: ops.searchsorted(x, x, "middle"), "left"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(te.ShapeError, match=message):
        mistake(te.placeholder((2, 3), name="x"))
