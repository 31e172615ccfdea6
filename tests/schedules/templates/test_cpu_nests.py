"""Loop nests chosen by cost are right, whichever candidate is taken, and do no needless work."""

import numpy as np
import pytest

import tedsl as te
from tedsl import nn, ops
from tedsl.ir.expr import Has, Load
from tedsl.ir.stmt import Store, statements
from tedsl.ir.walk import post_order
from tedsl.schedules.templates.choices import Choices

pytestmark = pytest.mark.filterwarnings("error")


def whole_numbers(subscripts, sizes, dtype):
    """Return operands whose products and sums are exact, so that any order gives the same bits."""
    random = np.random.default_rng(0)
    terms = subscripts.partition("->")[0].split(",")
    return [random.integers(-3, 4, [sizes[letter] for letter in term]).astype(dtype) for term in terms]


@pytest.mark.parametrize(
    "subscripts, sizes, dtype",
    [
        pytest.param("ik,kj->ij", {"i": 203, "k": 1100, "j": 67}, "float32", marks=pytest.mark.slow),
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


@pytest.mark.slow
def test_a_transposed_product_of_symbolic_sizes_serves_them_all():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    kernel = te.jit(lambda a, b: a.T @ b.T).program(te.placeholder((k, m)), te.placeholder((n, k))).build()
    for sizes in (1, 1, 1), (3, 0, 5), (7, 1030, 70), (200, 9, 130):
        a, b = whole_numbers("ki,jk", dict(zip("ikj", sizes, strict=True)), "float32")
        np.testing.assert_array_equal(kernel(a, b), a.T @ b.T)


def convolution(x, w, stride=1):
    c, r, s = (te.reduce_axis((0, extent)) for extent in w.shape[1:])
    side = x.shape[-1]

    def element(n, f, i, j):
        y, z = i * stride + r - 1, j * stride + s - 1
        padded = te.if_then_else(te.all(y >= 0, y < side, z >= 0, z < side), x[n, c, y, z], 0.0)
        return te.sum(padded * w[f, c, r, s], axis=[c, r, s])

    return te.compute((x.shape[0], w.shape[0], *[-(-side // stride)] * 2), element)


def windows(x, stride=1):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]


def input_gradient(head, w, side, stride):
    total = np.zeros((len(head), w.shape[1], side + 2, side + 2), "float32")
    for r, s in np.ndindex(3, 3):
        total[:, :, r : r + side : stride, s : s + side : stride] += np.einsum(
            "nfij,fc->ncij", head, w[:, :, r, s]
        )
    return total[:, :, 1:-1, 1:-1]


def in_both(formula, *shapes):
    return (lambda *x: formula(ops, *x)), (lambda *x: formula(np, *x)), shapes


FORMULAS = {
    "a computed factor": in_both(lambda xp, a, b: xp.maximum(a, 0) @ b, (50, 70), (70, 90)),
    "one tensor twice": in_both(lambda xp, a: a @ a.T, (70, 130)),
    "distances": in_both(lambda xp, a, b: ((a[:, None] - b) ** 2).sum(-1), (45, 19), (100, 19)),
    "min-plus": in_both(lambda xp, a, b: (a[:, :, None] + b).min(1), (33, 40), (40, 70)),
    "a deep, small product": in_both(lambda xp, a, b: a.T @ b, (20001, 9), (20001, 20)),
    "a transposition": in_both(lambda xp, a, b: a + 2 * b.T, (150, 70), (70, 150)),
    "a convolution": (
        convolution,
        lambda x, w: np.einsum("ncijrs,fcrs->nfij", windows(x), w),
        ((2, 20, 7, 7), (34, 20, 3, 3)),
    ),
    "the gradient of a strided convolution": (
        lambda x, w, head: te.grad(lambda x: (convolution(x, w, 2) * head).sum())(x),
        lambda x, w, head: input_gradient(head, w, 13, 2),
        ((2, 18, 13, 13), (10, 18, 3, 3), (2, 10, 7, 7)),
    ),
}


def program_of(name, target="llvm"):
    function, reference, shapes = FORMULAS[name]
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, shape).astype("float32") for shape in shapes]
    return te.jit(function, target).program(*arrays), arrays, reference(*arrays)


def knobs_of(program, values=None):
    choices = Choices(values)
    program._schedule(choices, {})
    return choices.knobs


@pytest.mark.parametrize("name", FORMULAS)
def test_the_best_candidate_gives_numpys_result(name):
    program, arrays, expected = program_of(name)
    assert any(knob.endswith(".tile") for knob in knobs_of(program))
    np.testing.assert_array_equal(program.build()(*arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=x86-64"])
@pytest.mark.parametrize("name", FORMULAS)
def test_every_runner_up_gives_numpys_result(name, target):
    program, arrays, expected = program_of(name, target)
    tile, knob = next(each for each in knobs_of(program).items() if each[0].endswith(".tile"))
    for position, option in enumerate(knob.options):
        blocks = tile.replace(".tile", ".blocks")
        options = knobs_of(program, {tile: option})[blocks].options
        choices = {tile: option, blocks: options[position % len(options)]}
        assert not program.verify(choices)
        np.testing.assert_array_equal(program.build(choices)(*arrays), expected, str(choices))


@pytest.mark.slow
def test_a_pooling_gradient_of_symbolic_sizes_packs_within_its_chunks():
    x = te.placeholder(tuple(te.var(name) for name in "ncdhw"))
    kernel = te.jit(te.grad(lambda x: nn.avg_pool3d(x, 2, ceil_mode=True).sum())).program(x).build()
    np.testing.assert_allclose(kernel(np.ones((2, 3, 4, 6, 8), "float32")), np.full((2, 3, 4, 6, 8), 1 / 8))


@pytest.mark.parametrize("dtype", ["int64", "int8", "bool", "float16"])
def test_a_transposition_of_any_type_is_numpys(dtype):
    a = np.random.default_rng(0).integers(0, 3, (130, 70)).astype(dtype)
    np.testing.assert_array_equal(
        te.jit(lambda a: ops.maximum(a.T, a.T[::-1]))(a), np.maximum(a.T, a.T[::-1])
    )


def test_the_tuner_can_change_the_vector_axis_and_starts_from_the_best():
    program, _, _ = program_of("a convolution")
    (knob,) = (knob for name, knob in knobs_of(program).items() if name.endswith(".tile"))
    assert knob.options[0] == knob.default
    assert len({option.partition("=")[0] for option in knob.options}) > 1


@pytest.mark.parametrize("target", ["llvm -mcpu=haswell", "llvm -mcpu=icelake-server"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: a @ a.T,
        lambda a: a.T @ a,
        lambda a: ops.tanh(a) @ a.T,
        lambda a: ((a[:, None] - a) ** 2).sum(-1),
    ],
)
def test_the_innermost_loop_reads_whole_vectors_and_computes_no_factor(function, target):
    lowered = te.jit(function, target).program(te.placeholder((384, 192))).lower()
    stores = (each for each in statements(lowered.body) if isinstance(each, Store))
    (update,) = {each for each in stores if each.buffer.name.endswith(".acc") and each.value.operands}
    loads = [node for node in post_order([update.value]) if isinstance(node, Load)]
    assert update.value.lanes >= 8 and not update.value.has & Has.CALL
    assert all(index.lanes == 1 for load in loads for index in load.indices[:-1])


def test_a_long_sum_of_products_is_as_accurate_as_a_blocked_one():
    a = np.full((8, 300_000), 0.1, "float32")
    exact = float(a[0, 0]) ** 2 * a.shape[1]
    np.testing.assert_allclose(te.jit(lambda a: a @ a.T)(a), np.full((8, 8), exact), rtol=2e-5)


def test_a_masked_term_stays_out_of_a_packed_product_even_if_it_is_infinite():
    a, b = whole_numbers("ik,kj", {"i": 40, "k": 60, "j": 70}, "float32")
    kept = np.arange(60) % 3 > 0
    expected = a[:, kept] @ b[kept]
    a[:, ~kept], b[~kept] = np.inf, np.nan

    def masked(a, b, kept):
        k = te.reduce_axis((0, 60))
        return te.compute((40, 70), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k, where=kept[k]))

    np.testing.assert_array_equal(te.jit(masked)(a, b, kept), expected)


def test_a_small_cache_gets_a_packed_product_with_a_long_sum_in_registers():
    a, b = te.placeholder((1024, 1024)), te.placeholder((1024, 1024))
    for product in (lambda a, b: a @ b), (lambda a, b: a.T @ b):
        program = te.jit(product, target="llvm -mtriple=x86_64-linux-gnu -mcpu=znver3").program(a, b)
        (blocks,) = (knob.default for name, knob in knobs_of(program).items() if name.endswith(".blocks"))
        assert int(blocks.split()[0].split("x")[2]) >= 256 and "(a1,a2)" in blocks
