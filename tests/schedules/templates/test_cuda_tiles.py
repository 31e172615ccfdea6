"""On a GPU, every reduction with reused operands is tiled as a matrix product is."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl as te
from tedsl import ops
from tests.codegen.cuda.building import automatic, whole_numbers

pytestmark = pytest.mark.cuda


def run(function, *arrays, shape):
    inputs = [te.placeholder(each.shape, name=f"x{k}") for k, each in enumerate(arrays)]
    kernel, result = automatic(inputs, [function(*inputs)]), np.empty(shape, "float32")
    return result, kernel.traffic(*arrays, result), kernel


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda xp, a: a @ a.T, id="one tensor twice"),
        pytest.param(lambda xp, a: xp.maximum(a, 0) @ a.T, id="a computed factor"),
        pytest.param(lambda xp, a: ((a[:, None] - a[None]) ** 2).sum(-1), id="distances"),
        pytest.param(lambda xp, a: (a[:, None] + a[None]).min(-1), id="min-plus"),
    ],
)
def test_each_operand_is_read_once_for_each_tile(formula):
    a = whole_numbers(128, 40)
    result, traffic, _ = run(lambda a: formula(ops, a), a, shape=(128, 128))
    assert_array_equal(result, formula(np, a))
    # Two operands, and two tiles of 64 along each side.
    assert traffic["x0"].reads.bytes <= 4 * a.nbytes


def convolution(x, w):
    """Depthwise if ``w`` has one channel."""
    c, r, s = (te.reduce_axis((0, extent)) for extent in w.shape[1:])
    side = x.shape[1]

    def element(f, i, j):
        y, z = i + r - 1, j + s - 1
        inside = te.all(y >= 0, y < side, z >= 0, z < side)
        value = te.if_then_else(inside, x[f if w.shape[1] == 1 else c, y, z], 0.0)
        return te.sum(value * w[f, c, r, s], axis=[c, r, s])

    return te.compute((w.shape[0], side, side), element)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))


def test_a_padded_convolution_reads_its_image_once_for_each_tap():
    x, w = whole_numbers(12, 13, 13), whole_numbers(30, 12, 3, 3)
    result, traffic, _ = run(convolution, x, w, shape=(30, 13, 13))
    assert_array_equal(result, np.einsum("cijrs,fcrs->fij", windows(x), w))
    assert traffic["x0"].reads.bytes <= 9 * x.nbytes


def test_a_depthwise_window_gives_each_result_one_thread():
    x, w = whole_numbers(4, 64, 64), whole_numbers(4, 1, 3, 3)
    result, traffic, kernel = run(convolution, x, w, shape=x.shape)
    assert_array_equal(result, np.einsum("fijrs,frs->fij", windows(x), w[:, 0]))
    (launch,) = traffic.launches
    assert np.prod(launch.grid) * np.prod(launch.block) == x.size
    assert "shfl" not in kernel.get_source()
