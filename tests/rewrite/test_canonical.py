import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.ir.expr import Binary
from tedsl.ir.walk import post_order
from tedsl.lang.evaluate import evaluate
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import ComputeOp
from tedsl.rewrite import REWRITES

RNG = np.random.default_rng(0)


def canonical(outputs, inputs):
    """Return the stages of the canonical form, having checked that it gives the same values."""
    rewritten = outputs
    for name in "skip_views", "views", "axes", "factors":
        rewritten = REWRITES[name](rewritten)
    values = {each: RNG.standard_normal(each.shape).astype("float32") for each in inputs}
    for new, old in zip(rewritten, outputs, strict=True):
        np.testing.assert_allclose(evaluate(new, values), evaluate(old, values), rtol=1e-4, atol=1e-5)
    return [op for op in topological_order(each.op for each in rewritten) if isinstance(op, ComputeOp)]


def product(stages):
    return next(op for op in stages if op.reduction is not None)


@pytest.mark.parametrize(
    "key, shape",
    [
        (np.s_[2:-1], (7, 6)),
        (np.s_[::3, 1:], (4, 5)),
        (np.s_[-1], (1, 6)),
        (np.s_[8:2:-2], (3, 6)),
    ],
)
def test_a_product_is_computed_only_where_a_slice_reads_it(key, shape):
    a, b = te.placeholder((10, 4)), te.placeholder((4, 6))
    assert product(canonical([ops.exp((a @ b)[key])], [a, b])).shape == shape


def test_two_slices_get_the_range_that_holds_both():
    a, b = te.placeholder((10, 4)), te.placeholder((4, 6))
    c = a @ b
    assert product(canonical([c[1:4] * c[3:6]], [a, b])).shape == (5, 6)


def test_the_gradient_of_a_slice_sums_over_no_zeros():
    a, b = te.placeholder((10, 4)), te.placeholder((4, 6))
    stages = canonical(te.gradient(ops.sum(ops.tanh(a @ b)[:7]), [a, b]), [a, b])
    extents = {axis.extent.value for op in stages if op.reduction is not None for axis in op.reduce_axis}
    assert extents == {4, 6, 7}


def test_no_division_is_left_between_the_stages_around_a_reshape():
    x = te.placeholder((3, 5, 7))
    loss = ops.sum(ops.logsumexp(x.reshape(15, 7), 1) ** 2)
    for op in canonical([loss, *te.gradient(loss, [x])], [x]):
        assert not any(isinstance(n, Binary) and n.operator in ("//", "%") for n in post_order(op.body))


def test_every_spelling_of_an_output_layer_gives_one_matrix_of_rows():
    h, w = te.placeholder((3, 6, 2)), te.placeholder((19, 2))
    spellings = (
        (h @ w.T)[:, :-1],
        h[:, :-1].reshape(-1, 2) @ w.T,
        (h[:, :-1, None] * w).sum(-1),
        (w @ h.swapaxes(1, 2)).swapaxes(1, 2)[:, :-1],
        ops.einsum("btk,vk->btv", h, w).reshape(-1).reshape(3, 6, 19)[:, :-1],
    )
    for logits in spellings:
        found = product(canonical([ops.logsumexp(logits, -1).sum()], [h, w]))
        assert (found.shape, len(found.reads)) == ((15, 19), 2)


def test_a_computed_factor_becomes_a_stage():
    a, b, k = te.placeholder((5, 4)), te.placeholder((4, 6)), te.reduce_axis((0, 4))
    c = te.compute((5, 6), lambda i, j: te.sum(te.exp(a[i, k]) * b[k, j], axis=k))
    assert [op.shape for op in canonical([c], [a, b])] == [(5, 4), (5, 6)]


def test_a_view_keeps_its_condition_on_sizes():
    n, m = te.var("n"), te.var("m")
    x, y = te.placeholder((n,)), te.placeholder((m,))
    view = te.compute((m,), lambda i: x[i + 1])
    out = te.compute((m,), lambda i: view[i] + y[i])
    kernel = te.build(te.auto_schedule(out), [x, y, out])
    np.testing.assert_array_equal(kernel(np.arange(4, dtype="float32"), np.ones(3, "float32")), [2, 3, 4])
    with pytest.raises(te.BoundsError, match="runs from 1 to m"):
        kernel(np.arange(3, dtype="float32"), np.ones(3, "float32"))


def test_a_gradient_for_a_view_survives_reading_past_views():
    a, b = te.placeholder((5, 4)), te.placeholder((4, 6))
    view = (a @ b).T
    gradients = te.gradient(ops.sum(ops.tanh(view.T)), [view, a])
    assert canonical(gradients, [a, b])
