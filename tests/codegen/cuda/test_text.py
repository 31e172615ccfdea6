"""The CUDA C that the emitter writes means what the IR does, to g++ and to NVRTC."""

import functools
import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as te
from tedsl.ir.dtypes import BITS, INTEGERS, numpy_dtype
from tedsl.lang.scatter import scatter_add
from tests.codegen.cuda.building import automatic, bind, build, spread, whole_numbers

pytestmark = pytest.mark.cuda


def test_any_name_is_safe():
    names = (
        "float",
        "expf",
        "threadIdx",
        "a.b",
        "a_b",
        "a_b",
        "NULL",
        "linux",
        "",
        'é"\n*/',
        "tedsl_copy",
        "lane",
    )
    inputs = [te.placeholder((2,), name=name) for name in names]
    total = te.compute(
        (2,), lambda i: te.maximum(sum(x[i] for x in inputs), te.exp(inputs[0][i] * 0)), name="main"
    )
    kernel = automatic(inputs, [total])
    assert kernel(*(np.float32([k, 10 * k]) for k in range(1, 13))).tolist() == [78, 780]
    assert list(kernel.resources) == ["main_kernel"]


def edges(dtype):
    limits = np.iinfo(dtype)
    values = {limits.min, limits.min + 1, -9, -8, -4, -1, 0, 1, 4, 9, limits.max - 1, limits.max}
    return np.array([each for each in sorted(values) if each >= limits.min], dtype)


INTEGER_RULES = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    *(lambda a, b: a // 4 + b % 4, lambda a, b: a // 3 - b % 3, lambda a, b: abs(a) ^ -b ^ ~a),
]


@pytest.mark.parametrize("dtypes", [INTEGERS[:4], INTEGERS[4:]], ids=["signed", "unsigned"])
def test_integers_wrap_and_floor_as_in_numpy(dtypes):
    inputs = [te.placeholder(edges(dtype).shape, dtype, dtype) for dtype in dtypes]

    def table(x):
        return te.compute((*x.shape, *x.shape), lambda i, j: [rule(x[i], x[j]) for rule in INTEGER_RULES])

    tables = [table(x) for x in inputs]
    kernel = automatic(inputs, [tensor for each in tables for tensor in each])
    results = iter(kernel(*map(edges, dtypes)))
    for values in map(edges, dtypes):
        for rule in INTEGER_RULES:
            with np.errstate(all="ignore"):
                assert_array_equal(next(results), rule(values[:, None], values[None, :]), strict=True)
    assert kernel.resources


def test_indices_floor_when_they_are_negative():
    v = te.placeholder((5,), "int64", "v")
    outputs = te.compute((5,), lambda i: (v[(i - 2) % 5], v[i] // -4, v[i] % -4, (i - 3) // 2, (i - 3) // 3))
    values, i = np.array([-9, -8, -1, 0, 9]), np.arange(5)
    expected = values[[3, 4, 0, 1, 2]], values // -4, values % -4, (i - 3) // 2, (i - 3) // 3
    assert_array_equal(automatic([v], outputs)(values), expected)


def test_arithmetic_on_small_indices_still_has_64_bits_and_wraps():
    def scrambled(i):
        return functools.reduce(lambda state, _: state * 1103515245 + 12345, range(3), i)

    rules = (
        *(lambda i: i >> 40, lambda i: (i + 5) >> (i % 64), lambda i: (i - 500) // 2**40),
        *(lambda i: scrambled(i) % 1000, lambda i: scrambled(i) // 1000),
    )
    outputs = te.compute((1000,), lambda i: [rule(i) for rule in rules])
    assert_array_equal(automatic([], outputs)(), [rule(np.arange(1000)) for rule in rules])


def test_conversions_saturate_and_round_to_even():
    values = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 300.7, -1.5, 1 + 2**-8, 1 + 3 * 2**-8, 1e-40, 0])
    x = te.placeholder(values.shape, name="x")
    outputs = te.compute(x.shape, lambda i: [x[i].astype(dtype) for dtype in BITS])
    results = automatic([x], outputs)(values)
    for dtype, result in zip(BITS, results, strict=True):
        if dtype in INTEGERS:
            limits = np.iinfo(dtype)
            finite = np.nan_to_num(values.astype(float)).tolist()
            assert result.tolist() == [min(max(int(each), limits.min), limits.max) for each in finite]
        else:
            with np.errstate(over="ignore"):
                assert_array_equal(result.astype(float), values.astype(numpy_dtype(dtype)).astype(float))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int8"])
def test_vectors_move_128_bits_and_stop_at_the_tail(dtype):
    x = te.placeholder((te.var("n"),), dtype, "x")
    y = te.compute(x.shape, lambda i: x[i] + x[i], name="y")
    s, lanes = te.create_schedule(y), 16 // np.dtype(dtype).itemsize
    vectors, lane = s[y].split(y.op.axis[0], lanes)
    s[y].vectorize(lane)
    bind(s[y], threadIdx_x=vectors)
    kernel, values = build(s, [x, y]), whole_numbers(5 * lanes + 1, dtype=dtype)
    assert_array_equal(kernel(values), 2 * values)
    traffic = kernel.traffic(values)
    assert traffic["x"].reads.widths == traffic["y"].writes.widths == {16: 5, values.itemsize: 1}
    assert kernel.resources["y_kernel"].stack_bytes == 0


def test_a_deep_expression_with_shared_values_is_written_in_linear_space():
    x = te.placeholder((3,), "float64", "x")
    deep = te.compute((3,), lambda i: functools.reduce(lambda v, _: v + 1, range(5000), x[i]))
    shared = te.compute((3,), lambda i: functools.reduce(lambda v, _: (v + v) * 0.5, range(100), x[i]))
    kernel = automatic([x], [deep, shared])
    assert_array_equal(kernel(np.arange(3.0)), [np.arange(3) + 5000, np.arange(3)])
    assert len(kernel.get_source()) < 200_000


@pytest.mark.parametrize(("length", "offset"), [(2**20, "i_block * 256 +"), (2**33, "i_block * 256LL +")])
def test_indices_have_64_bits_only_where_they_need_them(length, offset):
    x = te.placeholder((length,), name="x")
    y = te.compute(x.shape, lambda i: -x[i], name="y")
    s = te.create_schedule(y)
    spread(s[y], 256)
    source = build(s, [x, y], "cuda").get_source()
    assert offset in source
    assert ("LL" in source) == (length > 2**31)


def test_a_product_is_rounded_before_its_maximum_is_taken_off():
    x = te.placeholder((2, 3), name="x")
    kernel = automatic([x], [te.ops.softmax(x * 0.3)])
    assert_allclose(kernel(np.float32([[1e12, 0, 0], [0, 0, 3.3e15]])), [[1, 0, 0], [0, 0, 1]])
    assert "fma.rn.f32" in kernel.get_source("ptx")  # Those of expf, which are explicit.
    assert "mul.rn.f32" in kernel.get_source("ptx")  # With a rounding mode, ptxas may not fuse it.


def test_narrow_scatters_add_through_32_bits():
    x, k = te.placeholder((300,), "int8", "x"), te.reduce_axis((0, 300), "k")
    values = np.full(300, 3, "int8")
    result = automatic([x], [scatter_add((3,), [k], [k % 3], x[k])])(values)
    assert_array_equal(result, values.reshape(100, 3).sum(0, dtype="int8"), strict=True)


def test_memory_that_threads_share_across_a_barrier_is_not_restrict():
    """With ``__restrict__``, NVRTC keeps a value in a register across ``__syncthreads``."""
    x = te.placeholder((3, 64), name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    mirrored = te.compute(x.shape, lambda i, j: doubled[i, j] + doubled[i, 63 - j], name="mirrored")
    s = te.create_schedule(mirrored.op)
    row, column = mirrored.op.axis
    bind(s[mirrored], blockIdx_x=row, threadIdx_x=column)
    s[doubled].compute_at(s[mirrored], row)
    s[doubled].set_scope("global")
    bind(s[doubled], threadIdx_x=doubled.op.axis[1])
    kernel = build(s, [x, mirrored])
    values = whole_numbers(3, 64)
    assert_array_equal(kernel(values), 2 * (values + values[:, ::-1]))
    source = kernel.get_source()
    assert "__syncthreads();" in source
    assert "const float* __restrict__ x," in source
    assert "float* doubled" in source


def test_the_exponential_for_half_results_keeps_its_bound_its_subnormals_and_its_limits():
    """The float32 result is a scalar, so the half-typed array beside it decides which function is used."""
    x, at = te.placeholder((1,), name="x"), np.float32
    kernel = automatic([x], [te.exp(x).astype("bfloat16"), te.compute((), lambda: te.exp(x[0]))])
    assert "fast_exp(" in kernel.get_source()
    for value in np.linspace(-87, 88, 201, dtype=at):
        exact = np.exp(np.float64(value))
        assert abs(kernel(at([value]))[1] - exact) <= (5 + abs(value)) * 2**-23 * exact
    limits = [kernel(at([value]))[1] for value in (0, -np.inf, 89, np.inf, np.nan)]
    assert_array_equal(limits, [1, 0, np.inf, np.inf, np.nan])
    assert_allclose(kernel(at([-92]))[1], np.exp(-92.0), rtol=1e-4)
