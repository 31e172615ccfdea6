"""Indexing, shapes, promotion and special values, against NumPy and PyTorch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tedsl as te
from tedsl import ops
from tedsl.lang.evaluate import evaluate
from tests.ops.harness import run

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
INF, NAN = math.inf, math.nan


def counting(*shape):
    return np.arange(math.prod(shape), dtype="float64").reshape(shape) + 1


def agree(ours, theirs, *inputs):
    expected = np.asarray(theirs(*inputs))
    for symbolic in False, True:
        np.testing.assert_array_equal(run(ours, *inputs, symbolic=symbolic), expected, strict=True)


@settings(max_examples=150)
@given(st.data(), SHAPES)
def test_slicing_follows_numpy(data, shape):
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    key = key if isinstance(key, tuple) else (key,)
    key += () if any(each is Ellipsis for each in key) else (...,)
    agree(lambda x: x[key], lambda x: x[key], counting(*shape))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds_past_either_end_are_clamped_for_every_length(step):
    x = te.placeholder((te.var("n"),), "float64")
    bounds = [None, -(2**63), -5, -2, 0, 1, 4, 2**63 - 1]
    keys = [slice(start, stop, step) for start in bounds for stop in bounds]
    slices = [x[key] for key in keys]
    for data in counting(0), counting(1), counting(6):
        assert [each.tolist() for each in evaluate(slices, {x: data})] == [data[key].tolist() for key in keys]


@pytest.mark.parametrize(
    "index",
    [
        lambda x, t: x[t],
        lambda x, t: x[-1, 0, 2, -2],
        lambda x, t: x[:, t, t],
        lambda x, t: x[t, :, t],
        lambda x, t: x[:, 1, None, t],
        lambda x, t: x[0, :, t[:, None]],
        lambda x, t: x[..., t, 1:],
        lambda x, t: x[:, t, ..., t, :],
        lambda x, t: x[:, [0, -1], [[1], [2]]],
        lambda x, t: x[: x.shape[0] // 2, x.shape[1] - 1],
    ],
)
def test_index_tensors_put_their_axes_where_numpy_does(index):
    agree(index, index, counting(3, 4, 5, 6), np.array([2, -1, 0, 0, -3, 1, 1]))


@given(st.data(), SHAPES)
def test_reshape_keeps_row_major_order_and_its_gradient_undoes_it(data, shape):
    wanted = [*data.draw(st.permutations([*shape, 1]))]
    wanted[:2] = [math.prod(wanted[:2])]
    x, head = counting(*shape), counting(*wanted)
    value, gradient = run(lambda x, head: ops.reshape(x, wanted) * head, x, head, grad=True)
    np.testing.assert_array_equal(value, x.reshape(wanted) * head)
    np.testing.assert_array_equal(gradient, head.reshape(shape))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("widths", [2, (1, 0), [(0, 3), (9, 7)]])
def test_pad_follows_numpy(mode, widths):
    for x in counting(1, 4), counting(3, 2):
        agree(lambda x: ops.pad(x, widths, mode), lambda x: np.pad(x, widths, mode), x)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (6, 3, 4)]),
        ("i...i", [(3, 2, 3)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("i,j,k,k->ji", [(2,), (3,), (4,), (4,)]),
        (",i->i", [(), (0,)]),
    ],
)
def test_einsum_follows_numpy(subscripts, shapes):
    operands = [counting(*shape) for shape in shapes]
    agree(lambda *x: ops.einsum(subscripts, *x), lambda *x: np.einsum(subscripts, *x), *operands)


def test_einsum_of_a_chain_never_forms_the_outer_product():
    a, b, v = te.placeholder((100, 100)), te.placeholder((100, 100)), te.placeholder((100,))
    stages = te.dataflow_graph(ops.einsum("ij,jk,k", a, b, v))
    assert all(len(op.shape) == 1 for op in stages if op.input_tensors)


@pytest.mark.parametrize("name", ["sum", "prod", "any", "all", "cumsum", "cumprod"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_empty_and_single_axes_reduce_as_in_numpy(name, shape):
    agree(lambda x: getattr(ops, name)(x, 1), lambda x: getattr(np, name)(x, 1), counting(*shape))


@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "min"])
def test_the_first_extreme_or_nan_wins(name):
    x = np.array([[1, 5, 5, 1, 3], [2, NAN, 9, NAN, -9], [-INF] * 5, [INF] * 5])
    agree(lambda x: getattr(x, name)(1), lambda x: getattr(x, name)(1), x)


@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_take_can_wrap_or_clip_any_index(mode):
    indices = np.array([-9, -1, 0, 5, 6, 100], "int8")
    agree(lambda x, t: x.take(t, mode=mode), lambda x, t: x.take(t, mode=mode), counting(2, 3), indices)


def test_a_negative_index_is_out_of_bounds_inside_a_compute():
    with pytest.raises(te.BoundsError):
        run(lambda x: te.compute((2,), lambda i: x[i] + x[-1]), counting(3))


@pytest.mark.parametrize(
    "name, dtype", [("sum", "bool"), ("sum", "int8"), ("prod", "int16"), ("mean", "int32")]
)
def test_a_reduction_has_the_dtype_asked_for(name, dtype):
    agree(lambda x: getattr(x, name)(dtype=dtype), lambda x: getattr(x, name)(dtype=dtype), counting(2, 3))


def test_gather_nd_shares_batch_axes():
    x, t = counting(2, 3, 4), np.array([[[2], [0]], [[-1], [1]]])
    expected = np.stack([x[0, [2, 0]], x[1, [-1, 1]]])
    np.testing.assert_array_equal(run(lambda x, t: ops.gather_nd(x, t, 1, index_axis=-1), x, t), expected)


def test_constants_follow_numpy():
    nested = [[1, 2, 3], [4, 5, 6]]
    for made, expected in [
        (ops.arange(7, -2, -3), np.arange(7, -2, -3)),
        (ops.arange(3, 1), np.arange(3, 1)),
        (ops.arange(0.5, 2, 0.25), np.arange(0.5, 2, 0.25, "float32")),
        (ops.array(nested), np.array(nested)),
        (ops.array([0.1], "float64"), np.array([0.1])),
        (ops.full((2,), True), np.full(2, True)),
        (ops.ones((2, 0), "uint8"), np.ones((2, 0), "uint8")),
        (ops.one_hot([1, -100, 3], 3, axis=0), np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0]], "float32")),
        (ops.split(ops.arange(6), 3)[1], np.array([2, 3])),
    ]:
        np.testing.assert_array_equal(evaluate(made), expected, strict=True)


@pytest.mark.parametrize("first", ["bool", "uint8", "int8", "int32", "float16", "bfloat16", "float64"])
def test_promotion_follows_pytorch(first):
    def both(dtype):
        return te.placeholder((2,), dtype), torch.ones(2, dtype=getattr(torch, dtype))

    ours, theirs = both(first)
    pairs = [(ops.sum(ours), theirs.sum()), (ours.cumsum(0), theirs.cumsum(0)), (ours / 2, theirs / 2)]
    pairs += [(ours * 2, theirs * 2), (ours * 0.5, theirs * 0.5), (ops.exp(ours), theirs.exp())]
    for other, others in map(both, ["int16", "int64", "float16", "float32"]):
        pairs += [(ours * other, theirs * others), (ops.stack([ours, other]), torch.stack([theirs, others]))]
    assert [f"torch.{a.dtype}" for a, _ in pairs] == [str(b.dtype) for _, b in pairs]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (ops.sign, np.sign),
        (ops.relu, lambda x: np.maximum(x, 0)),
        (ops.softplus, lambda x: np.logaddexp(x, 0)),
        (ops.log_sigmoid, lambda x: -np.logaddexp(-x, 0)),
        (lambda x: ops.clip(x[:, None], x, 2), lambda x: np.clip(x[:, None], x, 2)),
        (lambda x: ops.logaddexp(x[:, None], x), lambda x: np.logaddexp(x[:, None], x)),
        (lambda x: ops.logsumexp(ops.stack([x, x]), 0), lambda x: np.logaddexp(x, x)),
        (
            lambda x: ops.xlogy(x[:, None], x),
            lambda x: torch.xlogy(torch.tensor(x)[:, None], torch.tensor(x)),
        ),
    ],
)
def test_infinities_nan_and_huge_values_come_out_right(ours, theirs):
    x = np.array([-INF, -1e300, -700, -1, 0, 3, 800, INF, NAN])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(ours, x), theirs(x), rtol=1e-14)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (ops.relu, torch.relu),
        (ops.abs, torch.abs),
        (ops.softplus, torch.nn.functional.softplus),
        # The gradient of clamp at a limit depends on the version.
        (lambda x: ops.clip(x, 0, 1), lambda x: x.where((x >= 0) & (x <= 1), x.detach().clamp(0, 1))),
        (lambda x: ops.maximum(x, 0), lambda x: x.maximum(torch.tensor(0))),
        (lambda x: ops.norm(x[:, None], 2, 1), lambda x: x[:, None].norm(2, 1)),
        (ops.prod, torch.prod),
        (ops.cumprod, lambda x: x.cumprod(0)),
    ],
)
def test_gradients_at_kinks_and_zeros_follow_pytorch(ours, theirs):
    x = torch.tensor([2.0, 0.0, 1.0, -3.0], dtype=torch.float64, requires_grad=True)
    theirs(x).sum().backward()
    np.testing.assert_allclose(run(ours, x.detach(), grad=True)[1], x.grad, rtol=1e-14)


def test_log_softmax_keeps_tiny_values_and_counts_ties():
    x = np.array([[30, 0, 1], [7, 7, -40]], "float32")
    expected = torch.tensor(x).double().log_softmax(1).numpy()
    expected[0, 0] = -(math.exp(-30) + math.exp(-29))
    np.testing.assert_allclose(run(ops.log_softmax, x), expected, rtol=1e-6)


def test_log_softmax_has_the_right_second_derivative_where_one_class_dominates():
    def curvature(x):
        (slope,) = te.gradient(ops.log_softmax(x)[0, ...], [x])
        return slope[:1]

    x = np.array([4.0, 0.0, 1.0])
    expected = torch.autograd.functional.hessian(lambda x: x.log_softmax(0)[0], torch.tensor(x))[0]
    np.testing.assert_allclose(run(curvature, x, grad=True)[1], expected, rtol=1e-12)
