import numpy as np
import pytest

import tedsl as te
from tedsl import ops

pytestmark = pytest.mark.filterwarnings("error")


def whole_numbers(subscripts, sizes, dtype):
    """Return operands whose products and sums are exact, so that any order gives the same bits."""
    random = np.random.default_rng(0)
    terms = subscripts.partition("->")[0].split(",")
    return [random.integers(-3, 4, [sizes[letter] for letter in term]).astype(dtype) for term in terms]


@pytest.mark.parametrize(
    "subscripts, sizes, dtype",
    [
        ("ik,kj->ij", {"i": 203, "k": 1100, "j": 67}, "float32"),
        ("ik,jk->ij", {"i": 29, "k": 1037, "j": 83}, "float32"),
        ("ki,kj->ij", {"i": 401, "k": 37, "j": 131}, "float64"),
        ("ki,jk->ji", {"i": 19, "k": 45, "j": 35}, "float16"),
        ("bik,bjk->bij", {"b": 3, "i": 5, "k": 70, "j": 7}, "int32"),
        ("ikl,jlk->ij", {"i": 13, "k": 9, "l": 21, "j": 18}, "float32"),
    ],
)
def test_every_layout_and_odd_size_gives_numpys_product(subscripts, sizes, dtype):
    a, b = whole_numbers(subscripts, sizes, dtype)
    product = te.jit(lambda a, b: ops.einsum(subscripts, a, b))(a, b)
    np.testing.assert_array_equal(product, np.einsum(subscripts, a, b))


def test_a_transposed_product_of_symbolic_sizes_serves_them_all():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    kernel = te.jit(lambda a, b: a.T @ b.T).program(te.placeholder((k, m)), te.placeholder((n, k))).build()
    for sizes in (1, 1, 1), (3, 0, 5), (7, 1030, 70), (200, 9, 130):
        a, b = whole_numbers("ki,jk", dict(zip("ikj", sizes, strict=True)), "float32")
        np.testing.assert_array_equal(kernel(a, b), a.T @ b.T)


def test_a_transposed_operand_is_packed_without_gathers():
    a = np.zeros((64, 128), "float32")
    assert "gather" not in te.jit(lambda a, b: a @ b.T).program(a, a).build().get_source("llvm")
