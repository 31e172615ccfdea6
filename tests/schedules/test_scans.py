"""How scans are scheduled: what they store, where their stages may go, and how many launches they take."""

import re

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.stmt import Allocate, For, LoopKind, statements
from tedsl.lang.evaluate import evaluate
from tedsl.lang.tensor import ScanOp
from tedsl.schedules.templates import apply_template
from tests.autodiff.reference import normal
from tests.devices import CUDA
from tests.ops.test_loops import attention, network, sinkhorn


def stored_bytes(outputs, inputs):
    function = te.lower(te.auto_schedule(outputs), [*inputs, *outputs])
    buffers = [each.buffer for each in statements(function.body) if isinstance(each, Allocate)]
    return sum(np.prod([int(n) for n in each.shape]) * np.dtype(each.dtype).itemsize for each in buffers)


def assert_agrees(s, outputs, *inputs, target="llvm", atol=1e-5):
    feed = {
        each: normal(*each.shape, seed=k).astype(numpy_dtype(each.dtype)) for k, each in enumerate(inputs)
    }
    result = te.build(s, [*inputs, *outputs], target=target)(*feed.values())
    np.testing.assert_allclose(result, evaluate(outputs[0], feed), rtol=1e-4, atol=atol)


@pytest.mark.slow
def test_an_attention_scan_stores_no_more_for_more_blocks():
    def stored(blocks):
        q, k, v = (te.placeholder(shape) for shape in ((4096, 64), *[(blocks, 128, 64)] * 2))
        return stored_bytes([attention(ops, q, k, v)], [q, k, v])

    assert stored(64) == stored(16) < 2 * 4096 * 64 * 4


def test_a_cumulative_sum_does_not_store_its_wide_total():
    x = te.placeholder((64, 4096))
    assert stored_bytes([ops.cumsum(x, 1)], [x]) <= 64 * 8


def test_the_gradient_of_a_loop_runs_the_loop_once_and_stores_no_matrix_for_each_step():
    cost = te.placeholder((256, 256))
    outputs = list(te.value_and_grad(lambda cost: ops.sum(sinkhorn(ops, cost) ** 2))(cost))
    assert sum(isinstance(stage.op, ScanOp) for stage in te.auto_schedule(outputs).stages) == 2
    assert stored_bytes(outputs, [cost]) < 3 * 256 * 256 * 4


def two_back(x):
    state = te.placeholder(x.shape, name="state")
    update = te.compute(x.shape, lambda t, *i: state(t - 2, *i) - 0.5 * state(t - 1, *i) + x(t, *i), "update")
    return te.scan(x[:2], update, state)


def test_a_window_holds_the_steps_that_are_read_later():
    x = te.placeholder((30, 3))
    last = two_back(x)[-6:] * 2
    s = te.create_schedule(last)
    assert "float32[8, 3]" in str(te.lower(s, [x, last]))
    assert_agrees(s, [last], x)


def test_recurrences_that_run_twice_keep_all_their_steps():
    x = te.placeholder((30, 3, 5))
    y = two_back(x)
    s = te.create_schedule(last := y[-1] * 2)
    outer, inner = s[y].split(s[y].fuse(*y.op.axis[1:]), 4)
    s[y].reorder(outer, y.op.scan_axis, inner)
    assert_agrees(s, [last], x)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_scan_can_be_computed_for_the_rows_that_its_reader_needs(factor):
    x = te.placeholder((10, 7))
    y = ops.cumsum(x, 1)
    s = te.create_schedule(z := ops.sum(y * x, 1))
    rows, _ = s[z].split(z.op.axis[0], 4)
    s["multiply"].compute_inline()
    s[y].compute_at(s[z], rows)
    s[y].reorder(s[y].split(y.op.axis[1], factor)[0], y.op.scan_axis)
    s[z].parallel(rows)
    assert "float32[4, 7]" in str(te.lower(s, [x, z]))
    assert_agrees(s, [z], x)


def test_a_stage_that_looks_back_at_an_input_runs_in_the_steps():
    x, state = te.placeholder((4, 3)), te.placeholder((5, 3))
    shifted = te.compute(state.shape, lambda t, i: x[t - 1, i] * 2)
    update = te.compute(state.shape, lambda t, i: state[t - 1, i] + shifted[t, i])
    y = te.scan(te.compute((1, 3), lambda t, i: 0.0), update, state, inputs=[shifted])
    s = te.create_schedule(y)
    s[shifted].compute_at(s[y], y.op.scan_axis)
    values = normal(4, 3).astype("float32")
    np.testing.assert_allclose(te.build(s, [x, y])(values)[1:], 2 * values.cumsum(0), rtol=1e-6)


def test_a_stage_may_read_two_states_of_different_rank():
    def mean(xs):
        def step(carry, x):
            return (carry[0] + x[:, 0], carry[1] + x), carry

        _, (counts, totals) = ops.scan(step, (xs[0, :, 0], xs[0]), xs)
        return totals / counts[:, :, None]

    assert (te.jit(mean)(np.ones((5, 64, 8))) == 1).all()


def test_a_product_in_a_step_gets_the_loops_that_it_would_have_alone():
    def loops(outputs):
        (stage,) = (each for each in te.auto_schedule(outputs).stages if each.name == "matmul")
        return re.findall(r"\d+ (?:unrolled|vectorized)", str(stage))

    w, h = te.placeholder((256, 256)), te.placeholder((48, 256))
    alone = loops([ops.tanh(h @ w)])
    assert len(alone) > 1 and loops([ops.fori_loop(0, 9, lambda _, h: ops.tanh(h @ w), h)]) == alone


@pytest.mark.parametrize("width, in_one_launch", [(64, True), (2048, False)])
def test_a_gpu_runs_a_whole_recurrence_in_one_launch_unless_a_step_fills_it(width, in_one_launch):
    inputs = [te.placeholder(shape) for shape in ((256, 4, width), (width, width), (4, width))]
    y = network(ops, *inputs)
    function = te.lower(te.auto_schedule(y, target="cuda"), [*inputs, y], target="cuda")
    on_host = [each for each in function.body if isinstance(each, For) and each.kind is not LoopKind.KERNEL]
    assert bool(on_host) != in_one_launch


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CUDA])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_steps_run_as_graphs(target, dtype):
    inputs = [te.placeholder(shape, dtype) for shape in ((3, 200, 40), (40, 40), (200, 40))]
    y = te.grad(lambda *xs: ops.sum(network(ops, xs[0], xs[1] * 0.1, xs[2]) ** 2))(*inputs).astype("float32")
    knobs = {f"scan{number}.launch_steps": True for number in range(100)}

    s = apply_template([y], te.parse_target(target), choices=knobs)
    # Tensor cores round the factors.
    assert_agrees(s, [y], *inputs, target=target, atol=1e-4 if dtype == "float32" else 0.03)


def test_a_rewrite_gives_a_scan_written_by_hand_the_gradient_of_a_loop():
    x, w, k = te.placeholder((4, 9), "float64"), te.placeholder((9, 9), "float64"), te.reduce_axis((0, 9))
    state = te.placeholder(x.shape, x.dtype)
    step = te.compute(x.shape, lambda t, i: te.tanh(te.sum(state[t - 1, k] * w[k, i], axis=k) + x[t, i]))
    outputs = te.gradient(ops.sum(te.scan(x[:1], step, state)), [w])
    plain, saving = te.create_schedule(outputs), te.auto_schedule(outputs)

    def products(s):
        return sum(
            len(getattr(stage.op, "reduce_axis", ())) > 0 and stage.op.dtypes[0] != "bool"
            for stage in s.stages
        )

    # Forwards, backwards, and for the weights. The plain gradient repeats the first in both of its passes.
    assert (products(saving), products(plain)) == (3, 5)
    assert_agrees(saving, outputs, x, w)
