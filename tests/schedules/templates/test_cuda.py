"""The CUDA templates give right results, and move each byte once."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as te
from tedsl import nn, ops
from tedsl.lang.evaluate import evaluate
from tedsl.schedules.templates import apply_template
from tedsl.schedules.templates.choices import Choices
from tedsl.target import parse_target
from tests.codegen.cuda.building import automatic, build, normal, whole_numbers
from tests.devices import CUDA
from tests.runtime.cuda.programs import expected_loss

pytestmark = pytest.mark.cuda
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def placeholders(shapes, symbolic=False):
    sizes = {n: te.var(f"n{n}") if symbolic else n for shape in shapes for n in shape}
    return [te.placeholder([sizes[n] for n in shape], name=f"x{k}") for k, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("function", "reference", "shape"),
    [
        pytest.param(lambda x: x * 2 + 1, lambda x: x * 2 + 1, (1000, 1003), id="map"),
        pytest.param(ops.sum, np.sum, (1024, 1025), id="full sum"),
        pytest.param(lambda x: ops.sum(x, 0), lambda x: x.sum(0), (2048, 512), id="column sum"),
        pytest.param(lambda x: ops.sum(x, 0), lambda x: x.sum(0), (200_000, 3), id="narrow column sum"),
        pytest.param(lambda x: ops.sum(x, 1), lambda x: x.sum(1), (4, 200_000), id="few long rows"),
        pytest.param(ops.transpose, np.transpose, (1000, 776), id="transpose"),
    ],
)
def test_a_pass_over_memory_fills_the_gpu_and_moves_each_byte_once(function, reference, shape):
    (x,), values = placeholders([shape]), whole_numbers(*shape)
    kernel = automatic([x], [function(x)])
    result = np.empty_like(reference(values), order="C")
    traffic = kernel.traffic(values, result)
    assert_array_equal(result, reference(values))
    assert math.prod(traffic.launches[0].grid) >= kernel.target.sm_count
    assert traffic["x0"].reads.bytes == values.nbytes
    assert traffic["x0"].reads.coalescing > 0.99
    assert traffic.bytes_read + traffic.bytes_written < 1.05 * (values.nbytes + result.nbytes)
    if result.size == values.size:
        assert traffic[kernel.signature.parameters[1].name].writes.coalescing > 0.99


def test_a_transposed_tile_is_padded_against_bank_conflicts():
    (x,) = placeholders([(64, 64)])
    assert "x0_shared[1056]" in automatic([x], [x.T], "cuda").get_source()


def test_a_product_reads_each_factor_once_for_each_tile():
    a, b = placeholders([(128, 96), (96, 192)])
    values, result = (whole_numbers(128, 96), whole_numbers(96, 192)), np.empty((128, 192), "float32")
    kernel = automatic([a, b], [a @ b])
    traffic = kernel.traffic(*values, result)
    assert_array_equal(result, values[0] @ values[1])
    # Tiles of 64 by 64, where one thread for each element would read the factors 192 and 128 times.
    assert traffic["x0"].reads.bytes == 3 * values[0].nbytes
    assert traffic["x1"].reads.bytes == 2 * values[1].nbytes
    assert min(traffic[name].reads.coalescing for name in ("x0", "x1")) > 0.99
    assert [each.stack_bytes for each in kernel.resources.values()] == [0]


def loss_kernel(rows, classes, target, dtype="float32", reduction="mean"):
    logits, labels = (
        te.placeholder((rows, classes), dtype, "logits"),
        te.placeholder((rows,), "int64", "labels"),
    )
    loss = nn.softmax_cross_entropy(logits, labels, reduction=reduction)
    return automatic(
        [logits, labels], [loss, *te.gradient(ops.sum(loss) if loss.ndim else loss, [logits])], target
    )


@pytest.mark.parametrize(
    ("arch", "classes", "passes", "clustered"),
    [
        (90, 1000, 1, False),
        (90, 32000, 1, True),
        (90, 50257, 1, True),
        (90, 128256, 1, True),
        (90, 262144, 1, True),
        (80, 32000, 1, False),
        (80, 50257, 2, False),
        slow(80, 1000, 1, False),
        slow(80, 128256, 2, False),
        slow(80, 262144, 2, False),
    ],
)
def test_cross_entropy_reads_its_logits_once_if_a_row_can_be_held(arch, classes, passes, clustered):
    kernel = loss_kernel(4, classes, f"cuda -emulate -arch=sm_{arch}")
    logits, labels = normal(4, classes), np.array([0, 7, classes // 2, classes - 1])
    results = np.empty((), "float32"), np.empty_like(logits)
    traffic = kernel.traffic(logits, labels, *results)
    for result, expected in zip(results, expected_loss(logits, labels, 1.0), strict=True):
        assert_allclose(result, expected, rtol=1e-5)
    reads, writes = traffic["logits"].reads, traffic["d_logits"].writes
    assert passes * logits.nbytes <= reads.bytes < 1.01 * passes * logits.nbytes
    assert writes.bytes == logits.nbytes
    for accesses in reads, writes:
        # Each row has two unaligned ends of up to three elements, and one label's logit.
        assert set(accesses.widths) <= {4, 16}
        assert accesses.widths[4] <= 4 * (6 * passes + 1)
        assert accesses.coalescing > 0.95
    assert any(launch.cluster[0] > 1 for launch in traffic.launches) == clustered
    assert len(traffic.launches) == 3
    assert "atomicAdd" not in kernel.get_source()


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (1000, "float32"),
        (50257, "float32"),
        (128256, "bfloat16"),
        *(slow(classes, "float32") for classes in (32000, 65536, 128256, 262144)),
        slow(50257, "bfloat16"),
    ],
)
def test_the_loss_kernels_compile_without_spills(arch, classes, dtype):
    resources = loss_kernel(4096, classes, f"cuda -arch=sm_{arch}", dtype).resources
    assert {(each.spill_bytes, each.stack_bytes) for each in resources.values()} == {(0, 0)}


@pytest.mark.parametrize("classes", [10, 40_000])
def test_the_gradient_may_take_the_place_of_the_logits(classes):
    step = te.jit(te.value_and_grad(nn.softmax_cross_entropy), target=CUDA, donate_argnums=0)
    logits, labels = normal(5, classes), np.arange(5)
    expected = expected_loss(logits, labels, 1.0)
    loss, gradient = step(logits, labels)
    assert np.shares_memory(gradient, logits)
    assert_allclose(loss, expected[0], rtol=1e-5)
    assert_allclose(gradient, expected[1], rtol=1e-5)


def test_one_kernel_serves_any_shape_and_rows_that_start_with_minus_infinity():
    kernel = loss_kernel(te.var("rows"), te.var("classes"), CUDA, reduction="none")
    for shape in (3, 2501), (2, 2):
        logits, labels = normal(*shape), np.full(shape[0], shape[1] - 1)
        logits[:, : shape[1] // 2] = -np.inf
        losses, gradient = kernel(logits, labels)
        total, expected = expected_loss(logits, labels, shape[0])
        assert_allclose(losses.sum(), total, rtol=1e-5)
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-9)


def with_gradients(function):
    def outputs(*inputs):
        result = function(*inputs)
        return [result, *te.gradient(ops.sum(result * result) if result.ndim else result, inputs)]

    return outputs


def layer_norm(x, weight, bias):
    centred = x - ops.mean(x, -1, keepdims=True)
    return centred * ops.rsqrt(ops.mean(centred**2, -1, keepdims=True) + 1e-5) * weight + bias


GRAPHS = {
    "map and sum": (with_gradients(nn.mse_loss), [(200, 333)] * 2),
    "short rows": (with_gradients(ops.softmax), [(99, 3)]),
    "rows across memory": (with_gradients(lambda x: ops.softmax(x, 1)), [(4, 21, 6, 7)]),
    "rows of two axes": (lambda x: [x / ops.sum(x * x, (1, 2), keepdims=True)], [(6, 33, 35)]),
    "rows and columns": (with_gradients(layer_norm), [(9, 770), (770,), (770,)]),
    "a row read backwards": (lambda x: [ops.softmax(x)[:, ::-1] * ops.sum(x, 1, keepdims=True)], [(6, 301)]),
    "part of a row": (lambda x: [ops.softmax(x[:, 1:])], [(6, 1003)]),
    "rows of four axes": (with_gradients(lambda x: ops.sum(ops.logsumexp(x, -1))), [(2, 3, 65, 2, 24)]),
    "one long row": (lambda x: [ops.softmax(x)], [(70_000,)]),
    "long columns": (lambda x: [ops.softmax(x, 0)], [(3000, 5)]),
    "batched ragged products": (with_gradients(ops.matmul), [(3, 33, 17), (3, 17, 40)]),
    "a product with itself": (lambda x: [x @ x.T], [(20, 30)]),
    "scans": (with_gradients(lambda x: ops.cumsum(x, 0)), [(7, 100)]),
    "a scatter": (with_gradients(lambda x: ops.take(x, ops.arange(90) * 7 % 50, 0)), [(50, 70)]),
}


def check(kernel, inputs, outputs, shapes):
    arrays = [normal(*shape) + k for k, shape in enumerate(shapes)]
    results = kernel(*arrays)
    expected = evaluate(outputs, dict(zip(inputs, arrays, strict=True)), float64=True)
    for result, wanted in zip(results if len(outputs) > 1 else [results], expected, strict=True):
        assert_allclose(result, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("symbolic", [False, slow(True)], ids=["constant", "symbolic"])
@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph_gets_a_right_schedule(name, symbolic):
    function, shapes = GRAPHS[name]
    inputs = placeholders(shapes, symbolic)
    outputs = function(*inputs)
    check(automatic(inputs, outputs), inputs, outputs, shapes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["map and sum", "rows of two axes", "long columns", "scans"])
def test_every_option_of_every_knob_gives_a_right_schedule(name):
    function, shapes = GRAPHS[name]
    inputs, target = placeholders(shapes), parse_target(CUDA)
    outputs = function(*inputs)
    apply_template(outputs, target, choices=(defaults := Choices()))
    for knob, (options, default) in defaults.knobs.items():
        for option in set(options) - {default}:
            schedule = apply_template(outputs, target, choices={knob: option})
            check(build(schedule, [*inputs, *outputs]), inputs, outputs, shapes)
