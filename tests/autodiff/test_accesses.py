import random

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.ir.expr import Has
from tedsl.lang.evaluate import evaluate
from tedsl.lang.tensor import ScatterOp
from tests.autodiff.reference import (
    added_operations,
    assert_matches_differences,
    normal,
    operations,
    run,
)


def gradient_stages(fn, *shapes):
    inputs = [te.placeholder(shape, "float64") for shape in shapes]
    output = fn(*inputs)
    return added_operations(output, te.gradient(output, inputs, te.placeholder(output.shape, "float64")))


ONE_TO_ONE = {
    "transpose": ((3, 4), lambda x: x.T),
    "shift": ((9,), lambda x: x[2:-1]),
    "stride": ((4, 11), lambda x: x[1::2, 1::3]),
    "reverse": ((9,), lambda x: x[7:0:-2]),
    "row": ((4, 3), lambda x: x[2, :]),
    "diagonal": ((4, 4), lambda x: te.compute((4,), lambda i: x[i, i])),
    "flatten": ((2, 3, 4), lambda x: ops.reshape(x, (24,))),
    "unflatten": ((24,), lambda x: ops.reshape(x, (2, 3, 4))),
    "reshape": ((2, 3, 4), lambda x: ops.reshape(x, (4, 6))),
    "reshape across": ((6, 4, 5), lambda x: ops.reshape(x, (5, 2, 3, 4))),
    "pad": ((3, 4), lambda x: ops.pad(x, ((1, 2), (0, 3)))),
    "concatenate": ((3, 4), lambda x: ops.concatenate([x, x * x, x[:1]])),
}


@pytest.mark.parametrize("name", ONE_TO_ONE)
def test_a_one_to_one_access_is_inverted_with_no_sum_scatter_or_check(name):
    shape, fn = ONE_TO_ONE[name]
    assert_matches_differences(lambda x: te.sin(fn(te.exp(x))), normal(*shape))
    for op in gradient_stages(fn, shape):
        assert not isinstance(op, ScatterOp)
        assert not any(value.has & (Has.REDUCE | Has.CHECKED) for value in op.expressions)


def convolve(x, w, stride=2):
    k = te.reduce_axis((0, w.shape[0]))
    length = (x.shape[0] - w.shape[0]) // stride + 1
    return te.compute((length,), lambda i: te.sum(x[i * stride + k] * w[k], axis=k))


def padded_window(x):
    k = te.reduce_axis((-1, 2))
    inside = lambda j: te.if_then_else(te.all(j >= 0, j < 7), x[j], 0.0)  # noqa: E731
    return te.compute((7,), lambda i: te.sum(inside(i + k) ** 2, axis=k))


def triangle(x):
    def prefix(i):
        k = te.reduce_axis((0, i + 1))
        return te.sum(x[k] * x[i], axis=k)

    return te.compute(x.shape, prefix)


MANY_TO_ONE = {
    "broadcast": (((3, 1), (4,)), lambda a, b: a * b + a),
    "no axes": (((), (2, 3)), lambda a, b: a / b),
    "matmul": (((3, 4), (4, 2)), lambda a, b: a @ b),
    "convolution": (((12,), (3,)), convolve),
    "padded window": (((7,),), padded_window),
    "triangle": (((5,),), triangle),
    "repeat": (((4,),), lambda x: te.compute((11,), lambda i: x[i // 3] * i)),
    "tile": (((4,),), lambda x: te.compute((10,), lambda i: x[i % 4] * i)),
    "roll": (((5,),), lambda x: te.compute((5,), lambda i: x[(i - 2) % 5] * i)),
}


@pytest.mark.parametrize("name", MANY_TO_ONE)
def test_an_element_that_is_read_many_times_gets_a_sum_and_no_scatter(name):
    shapes, fn = MANY_TO_ONE[name]
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    assert_matches_differences(lambda *xs: fn(*map(te.exp, xs)), *arrays)
    assert not any(isinstance(op, ScatterOp) for op in gradient_stages(fn, *shapes))


def test_a_convolution_sums_over_its_window_and_not_over_its_output():
    stages = gradient_stages(lambda x: convolve(x, te.placeholder((3,), "float64")), (1000,))
    assert [axis.extent.value for op in stages for axis in getattr(op, "reduce_axis", ())] == [3]


def test_accesses_with_symbolic_extents_are_inverted():
    a, b, c = te.var("a"), te.var("b"), te.var("c")
    x = te.placeholder((a, b, c), "float64")
    y = ops.reshape(ops.reshape(x, (a * b, c))[::2], (-1,))
    (gradient,) = te.gradient(ops.sum(y * y), [x])
    assert not any(isinstance(op, ScatterOp) for op in operations([gradient]))
    for shape in (3, 3, 2), (1, 1, 1), (2, 0, 3), (2, 3, 0):
        array = normal(*shape)
        kept = (np.arange(shape[0] * shape[1]) % 2 == 0).reshape(*shape[:2], 1)
        np.testing.assert_allclose(evaluate(gradient, {x: array}), 2 * array * kept)


def random_index(rng, axes, depth=2):
    if not depth:
        return rng.choice(axes)
    a, b, number = random_index(rng, axes, depth - 1), random_index(rng, axes, depth - 1), rng.randint(1, 4)
    choices = [
        a,
        a,
        a * number + b,
        a + number,
        number - a,
        a - b,
        a // number,
        a % number,
        a * number,
        a * b,
    ]
    return rng.choice([*choices, te.minimum(a, number)])


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.slow)])
def test_random_index_maps_send_each_head_to_the_element_that_was_read(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        shape, loop = ([rng.randint(1, 7) for _ in range(rng.randint(1, 3))] for _ in "ab")
        x, head = te.placeholder(shape, "float64"), te.placeholder(loop, "float64")

        def element(*axes, rng=rng, x=x):
            indices = [random_index(rng, axes, rng.randint(0, 2)) for _ in x.shape]
            inside = [(index >= 0) & (index < extent) for index, extent in zip(indices, x.shape, strict=True)]
            return te.if_then_else(te.all(*inside), x(*indices), -1.0)

        y, size, weights = te.compute(loop, element), np.prod(shape), normal(*loop)
        places = evaluate(y, {x: np.arange(size, dtype=float).reshape(shape)}).astype(int)
        expected = np.bincount(places[places >= 0], weights[places >= 0], size).reshape(shape)
        (gradient,) = te.gradient(y, [x], head)
        np.testing.assert_allclose(
            evaluate(gradient, {head: weights}), expected, atol=1e-12, err_msg=str(seed)
        )


def embed(table, rows):
    return te.compute((*rows.shape, table.shape[1]), lambda i, j: table[rows[i], j])


def test_a_gather_with_repeats_has_first_and_second_derivatives():
    rows = np.array([2, 0, 2, 2, 4])
    loss = lambda table, rows: ops.sum(te.sin(embed(te.exp(table), rows)))  # noqa: E731
    assert_matches_differences(loss, normal(6, 3), rows)
    assert_matches_differences(te.grad(loss), normal(6, 3), rows)


def test_the_gradient_of_a_gather_loops_over_what_was_gathered_only():
    stages = gradient_stages(lambda table: embed(table, te.placeholder((7,), "int32")), (50000, 3))
    (scatter,) = (op for op in stages if isinstance(op, ScatterOp))
    assert sorted(axis.extent.value for axis in (*scatter.axis, *scatter.reduce_axis)) == [3, 7]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: ops.sum(te.compute(t.shape, lambda i: x[i, t[i]])),
        lambda x, t: ops.sum(embed(x.T, t)),
        lambda x, t: ops.sum(te.compute(t.shape, lambda i: ops.broadcast_to(x[:, :1], x.shape)[i, t[i]])),
    ],
)
@pytest.mark.parametrize("label", [3, -2])
def test_a_gradient_alone_still_refuses_a_bad_label(loss, label):
    with pytest.raises(te.BoundsError, match=str(label)):
        run(te.grad(loss), normal(2, 3), [0, label])


def test_an_ignored_label_is_not_checked():
    def loss(x, t):
        return ops.sum(te.compute(t.shape, lambda i: te.if_then_else(t[i] == -100, 0.0, te.exp(x)[i, t[i]])))

    assert run(te.grad(loss), np.zeros((2, 3)), [-100, 1]).tolist() == [[0, 0, 0], [0, 1, 0]]


def test_a_gradient_alone_still_refuses_an_input_that_is_too_short():
    x = te.placeholder((te.var("n"),), "float64")
    (gradient,) = te.gradient(ops.sum(te.compute((6,), lambda i: x[i])), [x])
    assert evaluate(gradient, {x: np.zeros(7)}).tolist() == [1] * 6 + [0]
    with pytest.raises(te.ShapeError, match="from 0 to 5"):
        evaluate(gradient, {x: np.zeros(4)})


def test_a_bias_over_an_empty_batch_has_a_zero_gradient():
    x, bias = te.placeholder((te.var("n"), 2), "float64"), te.placeholder((2,), "float64")
    (gradient,) = te.gradient(ops.mean((x + bias) ** 2), [bias])
    assert evaluate(gradient, {x: np.zeros((0, 2)), bias: np.ones(2)}).tolist() == [0, 0]
