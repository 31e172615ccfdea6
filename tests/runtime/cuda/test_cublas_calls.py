"""The arguments that cuBLAS receives, read as its manual defines them: by columns."""

import array
import ctypes
import itertools

import numpy as np
import pytest

from tedsl.codegen.cuda.program import Argument, Matrices, Product
from tedsl.runtime.cuda import cublas


def gemm(name, handle, *arguments):
    if not name.startswith("cublasGemm"):
        return
    values = [getattr(getattr(each, "_obj", each), "value", each) for each in arguments]
    width = 4 if "Batched" in name else 3
    flip_a, flip_b, m, n, k, alpha = values[:6]
    a, b, (beta, *c) = values[6:][:width], values[6 + width :][:width], values[6 + 2 * width :][: width + 1]

    def matrix(operand, number, rows, columns, flipped):
        address, _, leading, *stride = operand
        shape = (columns, rows) if flipped else (rows, columns)
        assert leading >= shape[0]
        memory = (ctypes.c_char * (4 * (leading * (shape[1] - 1) + shape[0]))).from_address(
            address + 4 * number * sum(stride)
        )
        stored = np.ndarray(shape, "float32", memory, strides=(4, 4 * leading))
        return stored.T if flipped else stored

    for number in range(values[-3] if width == 4 else 1):
        result = matrix(c, number, m, n, False)
        result[:] = alpha * matrix(a, number, m, k, flip_a) @ matrix(b, number, k, n, flip_b) + beta * result


@pytest.mark.parametrize("extents", [(1, 3, 4, 5), (2, 3, 4, 5), (1, 1, 4, 5), (2, 3, 1, 5), (1, 3, 4, 1)])
@pytest.mark.parametrize("accumulates", [0, 1])
def test_every_layout_of_the_three_matrices_gives_their_product(extents, accumulates, monkeypatch):
    monkeypatch.setattr(cublas, "_call", gemm)
    batch, rows, columns, depth = extents
    for flips in itertools.product((False, True), repeat=3):
        wholes = np.random.default_rng(0).integers(-4, 5, (3, 2, 7, 7)).astype("float32")
        shapes = (rows, columns), (rows, depth), (depth, columns)
        views = [
            (whole.swapaxes(1, 2) if flip else whole)[:batch, 1 : 1 + m, 1 : 1 + n]
            for whole, flip, (m, n) in zip(wholes, flips, shapes, strict=True)
        ]
        expected = views[1] @ views[2] + accumulates * views[0]
        operands = [
            Matrices(Argument("parameter"), "float32", 8, tuple(each // 4 for each in view.strides))
            for view in views
        ]
        product = Product(extents, accumulates, *operands, Argument("workspace"))
        words = array.array("q", [*(whole.ctypes.data for whole in wholes), 0])
        cublas.prepare_product(object(), product, words, range(4))(0)
        np.testing.assert_array_equal(views[0], expected)


@pytest.mark.parametrize(
    ("dtype", "tf32", "compute_type"),
    [("float32", False, 68), ("float32", True, 77), ("bfloat16", True, 68), ("float64", True, 70)],
)
def test_only_a_float32_product_uses_tf32_and_only_if_allowed(dtype, tf32, compute_type, monkeypatch):
    calls = {}
    monkeypatch.setattr(cublas, "_call", lambda name, *arguments: calls.update({name: arguments}))
    matrices = Matrices(Argument("parameter"), dtype, 0, (0, 4, 1))
    product = Product((1, 4, 4, 4), 0, matrices, matrices, matrices, Argument("workspace"))
    cublas.prepare_product(object(), product, array.array("q", [0] * 4), range(4), tf32)(0)
    assert calls["cublasGemmEx_64"][-2] == compute_type
