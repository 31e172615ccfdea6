import dataclasses
import functools
import inspect
import numbers
import pickle

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tests.runtime.cpu.test_plans import python_frames

GUARDS_ONLY = ["guarded", "guards_hold"]
X = np.array([[1, 2, 4], [0, -1, 3]], np.float32)


def scale(x, factor=2.0):
    return x * factor


@te.jit
def decorated(x):
    return x * 2.0


def test_floats_are_run_time_values_and_keep_the_arrays_dtype():
    f = te.jit(scale)
    for factor in 3.0, -0.5, np.float64(4), np.float32(5):
        np.testing.assert_array_equal(f(X, factor), X * np.float32(factor), strict=True)
    assert f.compile_count == 1


def test_a_repeated_call_runs_only_its_guards_even_with_keywords_and_constants():
    f = te.jit(lambda x, flags, factor: (x * factor, (x * factor,) if flags[0] else ()))
    flags = (True, "mean")
    f(X, flags, factor=1.0)
    assert python_frames(lambda: f(X, flags, factor=2.0)) == GUARDS_ONLY
    first, (second,) = f(X, flags, factor=3.0)
    assert first.tolist() == second.tolist() == (3 * X).tolist() and not np.shares_memory(first, second)


def test_keywords_in_another_order_reach_the_right_parameters():
    f = te.jit(lambda x, a, b: x * a + b)
    for _ in range(2):
        assert f(X, a=2.0, b=1.0)[0, 2] == 9 and f(X, b=2.0, a=1.0)[0, 2] == 6


def test_constants_that_compare_equal_are_still_different_programs():
    f = te.jit(lambda x, c: (x, repr(c)), static_argnames="c")
    for constant in [1, True, 1.0, 0.0, -0.0, (1,), (True,), [1], None, "1"] * 2:
        assert f(X, constant)[1] == repr(constant)


def test_a_list_of_constants_may_change_between_calls():
    f, options = te.jit(lambda x, options: (x, options[0])), [1]
    assert f(X, options)[1] == f(X, options)[1] == 1
    options[0] = 2
    assert f(X, options)[1] == 2


def test_python_may_branch_on_a_float():
    def either(x, limit):
        return x * 2.0 if limit > 0 else x

    for f in te.jit(either), te.jit(static_argnames=["limit"])(either):
        assert [f(X, limit)[0, 2] for limit in (1.0, -1.0, 1.0, 2.0)] == [8, 4, 8, 8]
        assert f.compile_count == 2


@pytest.mark.parametrize(
    "factor",
    [
        lambda k: 0.1 ** ((k >= 30) + (k >= 60)),
        lambda k: 2 ** -((k > 5) + (k > 50)),
        lambda k: k if isinstance(k, numbers.Real) else 0,
        lambda k: 2 if type(k) is float and k > 50 else 1,
        lambda k: {70.0: 7}.get(k, 1),
        lambda k: 3 + (2 * k in {140.0}),
        lambda k: len(f"{k}"),
        np.sqrt,
    ],
)
def test_python_sees_the_true_value_of_a_float(factor):
    f = te.jit(lambda x, k: x * factor(k))
    for k in 1.0, 40.0, 70.0, 1.0, 70.0:
        np.testing.assert_allclose(f(X, k), X * factor(k), rtol=1e-6)


def test_a_tensors_dtype_equals_the_types_of_that_name():
    torch = pytest.importorskip("torch")
    dtype = te.placeholder((), "float32").dtype
    assert all(dtype == each for each in ("float32", np.float32, np.dtype("f4"), torch.float32))
    assert all(dtype != each for each in ("float64", np.float16, float, torch.int32, None, 4, dict))
    assert {"float32": 1}[dtype] == 1 and type(te.placeholder((), dtype).op.dtypes[0]) is str
    assert te.jit(lambda x: x * (2 if x.dtype in (np.float16, np.float32) else 1))(X)[0, 2] == 8


def test_nests_go_in_and_come_out():
    f = te.jit(lambda batch: {"same": batch["x"], "rest": [batch["x"][0, 2] * batch["w"][0], None, 7]})
    for _ in range(2):
        result = f({"x": X, "w": [0.5]})
        assert result["same"].tolist() == X.tolist() and not np.shares_memory(result["same"], X)
        assert result["rest"] == [2, None, 7]
    assert te.jit(lambda x: x.ndim)(X) == 2


def test_a_loss_its_gradient_and_extra_outputs_come_from_one_call():
    def loss(x):
        return ops.sum(x * x), {"peak": ops.max(x)}

    step = te.jit(te.value_and_grad(loss, has_aux=True))
    for _ in range(2):
        (value, extra), gradient = step(X)
        assert (value, extra["peak"], gradient.tolist()) == (31, 4, (2 * X).tolist())


def test_a_changing_batch_size_needs_one_more_kernel():
    f = te.jit(lambda x, rows, columns: ops.mean(x * rows[:, None] * columns, axis=0))
    columns = np.array([1, 2, 3], np.float32)
    for n in [3, 5, 17, 2, 3, 64, *range(20, 50)]:
        x, rows = np.ones((n, 3), np.float32), np.arange(n, dtype=np.float32)
        np.testing.assert_allclose(f(x, rows, columns), columns * (n - 1) / 2, rtol=1e-6)
    assert f.compile_count == 2
    with pytest.raises(te.ShapeError, match="broadcast"):
        f(x, rows[:7], columns)
    np.testing.assert_allclose(f(x, rows[1:2], columns), columns, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * len(x), lambda x: x * len(x)),
        (lambda x: x * x.shape[0], lambda x: x * x.shape[0]),
        (lambda x: (x, x.shape[0])[::-1][0], len),
    ],
)
def test_a_function_that_needs_the_batch_size_itself_gets_it(function, expected):
    f = te.jit(function)
    for n in 2, 3, 4:
        x = np.arange(n, dtype=np.int32)
        np.testing.assert_array_equal(f(x), expected(x), strict=True)


def test_a_donated_array_becomes_the_result():
    f = te.jit(scale, donate_argnums=0)
    for _ in range(2):
        x = X.copy()
        assert f(x) is x and x.tolist() == (2 * X).tolist()


def test_a_donation_never_changes_a_result():
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    transpose = te.jit(lambda x: te.compute((3, 3), lambda i, j: x[j, i]), donate_argnums=0)
    add_transpose = te.jit(lambda x, y: te.compute((3, 3), lambda i, j: x[i, j] + y[j, i]), donate_argnums=0)
    for _ in range(2):
        assert transpose(square.copy()).tolist() == square.T.tolist()
        assert add_transpose(square.copy(), square).tolist() == (square + square.T).tolist()
        twice = square.copy()
        assert add_transpose(twice, twice).tolist() == (square + square.T).tolist()


def test_pytorch_tensors_give_pytorch_tensors():
    torch = pytest.importorskip("torch")
    f, x = te.jit(scale), torch.tensor(X)
    for result in f(x), f(x), f(x=x), te.jit(lambda pair: scale(pair[0]))([x]):
        assert torch.equal(result, 2 * x)
    assert te.jit(scale, donate_argnums=0)(x).data_ptr() == x.data_ptr() and x._version == 1


def test_inside_another_trace_a_jitted_function_is_inlined():
    inner = te.jit(scale)
    assert te.jit(te.grad(lambda x: ops.sum(inner(x, 3.0))))(X).tolist() == [[3] * 3] * 2
    assert te.jit(inner)(X).tolist() == (2 * X).tolist() and inner.compile_count == 0


def test_it_stands_in_for_the_function():
    @dataclasses.dataclass(frozen=True)
    class Model:
        factor: float

        @te.jit
        def apply(self, x):
            return x * self.factor

    assert [Model(factor).apply(X)[0, 2] for factor in (2.0, 3.0)] == [8, 12]
    assert te.jit(functools.partial(scale, factor=3.0))(X)[0, 2] == 12
    assert inspect.signature(te.jit(scale)) == inspect.signature(scale) and decorated.__name__ == "decorated"
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(te.jit(scale, static_argnames="factor")))(X, 3.0)[0, 2] == 12


def energy(x, factor=2.0):
    return ops.sum(x * x) * factor, None


def straight_through(x):
    return ops.sum(x), lambda head: ops.full(x.shape, 7.0) * head


@te.grad
def slope(x):
    return ops.sum(x * x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (te.value_and_grad(energy, has_aux=True), ((62, None), 4 * X)),
        (te.grad(energy, (0,), True), ((4 * X,), None)),
        (te.grad(te.checkpoint(functools.partial(energy, factor=3.0)), has_aux=True), (6 * X, None)),
        (te.grad(te.custom_gradient(straight_through)), np.full_like(X, 7)),
        (te.grad(te.jit(ops.sum)), np.ones_like(X)),
        (slope, 2 * X),
    ],
)
def test_a_jitted_gradient_can_be_pickled(function, expected):
    step = te.jit(function)
    step(X)
    np.testing.assert_equal(pickle.loads(pickle.dumps(step))(X), expected)


def test_a_gradient_stands_in_for_its_function():
    class Model:
        step = te.jit(te.grad(lambda self, x: ops.sum(3 * x), argnums=1))
        inner = te.grad(lambda self, x: ops.sum(3 * x), argnums=1)

    assert Model().step(X)[0, 0] == te.jit(Model().inner)(X)[0, 0] == 3
    assert inspect.signature(te.grad(energy)) == inspect.signature(energy) and slope.__name__ == "slope"
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (slope, te.sum, te.max))


def test_tools_reach_the_graph_the_loops_and_the_kernel():
    f = te.jit(scale)
    program = f.program(te.placeholder((te.var("n"), 3), name="rows"), 0.0)
    passes = []
    assert "rows" in str(program.lower(observe=lambda name, _: passes.append(name))) and passes
    assert program.build()(*f.kernel_inputs(X, 3.0))[0, 2] == 12
    assert te.build(program.schedule(), program.args)(X, 4.0)[0, 2] == 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: te.jit(3), "Python function"),
        (lambda: te.jit(scale, static_argnames="gamma"), "'gamma', but the parameters are x, factor"),
        (lambda: te.jit(scale, donate_argnums=2), "donate_argnums holds 2"),
        (lambda: te.jit(scale, donate_argnums="x"), "donate_argnums takes"),
        (lambda: te.jit(scale, target="tpu"), "unknown target"),
        (lambda: te.jit(scale, static_argnames="x")(X), "'x' is an array"),
        (lambda: te.jit(scale)(X, {2}), "'factor' .* must be hashable"),
        (lambda: te.jit(scale)(X.astype("complex64")), "'x' is complex64"),
        (lambda: te.jit(lambda x: object())(X), "must return tensors"),
        (lambda: te.grad(lambda x: ops.sum(x))(X), "jit"),
        (lambda: te.jit(te.grad(lambda k: k * k))(3), "no gradient with respect to 3"),
    ],
)
def test_a_misuse_says_what_is_wrong(call, message):
    with pytest.raises(te.TedslError, match=message):
        call()
