"""The default schedule of half-precision products. Small whole numbers make every sum exact."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.schedules.templates import apply_template
from tedsl.target import parse_target
from tests.codegen.cuda.building import EMULATED, build
from tests.devices import CUDA
from tests.schedules.templates.knobs import Preferring

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error")]
TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def halves(*shape, dtype="bfloat16"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(TYPES[dtype])


def wide(array):
    return np.asarray(array).astype("float64")


def compiled(function, *arrays, target=CUDA, shapes=None, **knobs):
    """Build ``function`` with every knob whose name ends in a key of ``knobs`` set to its value."""
    shapes = shapes or [each.shape for each in arrays]
    inputs = [te.placeholder(shape, each.dtype.name) for shape, each in zip(shapes, arrays, strict=True)]
    result = function(*inputs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    choices = Preferring(knobs | ({"cut": "0"} if "chunk" in knobs else {}))
    budget = 24_000 if "chunk" in knobs else None
    schedule = apply_template(outputs, parse_target(target), choices=choices, memory_budget=budget)
    assert choices.taken >= set(knobs)
    return build(schedule, [*inputs, *outputs], target)


def assert_rounds(result, exact):
    np.testing.assert_array_equal(wide(result), wide(exact.astype("float32").astype(result.dtype)))


def check(function, *arrays, reference=None, **options):
    kernel = compiled(function, *arrays, **options)
    assert "mma.sync" in kernel.get_source()
    assert_rounds(kernel(*arrays), (reference or function)(*map(wide, arrays)))
    return kernel


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ij"])
def test_each_layout_of_the_factors_is_right_past_the_edges_of_the_tiles(subscripts, dtype):
    sizes = {"i": 72, "j": 88, "k": 200}
    a, b = (halves(*(sizes[axis] for axis in term), dtype=dtype) for term in subscripts[:5].split(","))
    kernel = check(
        lambda a, b: ops.einsum(subscripts, a, b), a, b, reference=lambda a, b: np.einsum(subscripts, a, b)
    )
    assert "copy_async<16>(" in kernel.get_source()


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(8, 8, 2), (33, 17, 67), (65, 50, 36), slow(9, 131, 16), slow(130, 70, 129), slow(16, 8, 1000)],
)
def test_sizes_need_not_be_multiples_of_anything(rows, columns, depth):
    check(lambda a, b: a @ b, halves(rows, depth), halves(depth, columns))


def test_rows_of_odd_length_are_aligned_by_a_copy_if_they_are_used_often():
    a, b = halves(2, 260, 37), halves(37, 21)
    kernel = check(lambda a, b: a @ b, a, b)
    assert kernel.get_source().count("__global__") == 2
    kernel = check(lambda a, b: a @ b, a, b, aligned_copy=True)
    assert kernel.get_source().count("copy_async<16>(") == 4
    check(lambda z: z @ z.T, halves(20, 45), aligned_copy=True)


def test_one_kernel_serves_every_symbolic_size():
    m, n, k = (te.var(name) for name in "mnk")
    kernel = check(lambda a, b: a @ b, halves(40, 136), halves(136, 24), shapes=[(m, k), (k, n)])
    for rows, columns, depth in (1, 1, 1), (131, 9, 70), (5, 130, 8), (7, 3, 0), (0, 4, 4):
        a, b = halves(rows, depth), halves(depth, columns)
        assert_rounds(kernel(a, b), wide(a) @ wide(b))


def test_batches_broadcast_and_several_axes_are_summed():
    check(lambda a, b: a @ b, halves(2, 3, 20, 40), halves(3, 40, 24))
    subscripts = "bti,btj->ij"
    a, b = halves(3, 40, 24), halves(3, 40, 16)
    check(lambda a, b: ops.einsum(subscripts, a, b), a, b, reference=lambda a, b: np.einsum(subscripts, a, b))


def test_a_batch_may_be_the_contiguous_axis():
    subscripts = "ikb,kjb->bij"
    a, b = halves(20, 40, 3), halves(40, 24, 3)
    check(lambda a, b: ops.einsum(subscripts, a, b), a, b, reference=lambda a, b: np.einsum(subscripts, a, b))


def test_one_tensor_may_be_both_factors():
    check(lambda z: z @ z.T, halves(70, 48))
    check(lambda z: z.T @ z, halves(70, 48))


def test_a_factor_may_be_a_view_that_merges_axes():
    check(lambda a, b: a.transpose(1, 0, 2).reshape(30, 32) @ b, halves(5, 6, 32), halves(32, 16))


def test_what_lies_past_the_end_of_the_sum_does_not_reach_the_result():
    a, b = halves(24, 64), halves(64, 24)
    a[:, 37:], b[37:] = np.inf, np.nan
    check(lambda a, b: a[:, :37] @ b[:37], a, b)
    check(lambda a, b: a[:, :37] @ b, a, b[:37].copy())


def test_an_infinity_spoils_only_its_own_row():
    a, b = halves(20, 24), np.abs(halves(24, 20)) + TYPES["bfloat16"](1)
    a[19, 23] = np.inf
    result = wide(compiled(lambda a, b: a @ b, a, b)(a, b))
    assert np.isposinf(result[19]).all()
    assert np.isfinite(result[:19]).all()


def test_factors_that_are_widened_first_give_a_float32_result():
    a, b = halves(40, 300) * TYPES["bfloat16"](5), halves(300, 24)
    kernel = check(lambda a, b: a.astype("float32") @ b.astype("float32"), a, b, reference=np.matmul)
    assert kernel(a, b).dtype == np.float32


@pytest.mark.parametrize("shape", [(70, 50), (20, 24)])
def test_an_elementwise_epilogue_runs_in_the_same_launch(shape):
    arrays = halves(2, shape[0], 40), halves(40, shape[1]), halves(shape[1])
    kernel = check(
        lambda a, b, bias: ops.maximum(a @ b + bias, 0),
        *arrays,
        reference=lambda a, b, bias: np.maximum(a @ b + bias, 0),
    )
    assert kernel.get_source().count("__global__") == 1


def test_an_epilogue_may_read_another_tensor_up_to_its_edges():
    check(lambda a, b, c: a @ b + c, halves(75, 32), halves(32, 70), halves(75, 70), tile_rows=64)


def test_an_epilogue_of_two_products_takes_one_of_them_in():
    kernel = check(lambda a, b, c: a @ b - a @ c, halves(24, 32), halves(32, 40), -halves(32, 40))
    assert kernel.get_source().count("__global__") == 2


@pytest.mark.parametrize("aligned_copy", [False, True])
def test_a_sum_across_chunks_uses_tensor_cores(aligned_copy):
    def function(module, x, w):
        return module.clip(x @ w, -1, 1).astype(x.dtype).T @ x

    x, w = halves(300, 24), halves(24, 43)
    kernel = compiled(
        lambda x, w: ops.clip((x @ w).astype("float32"), -1, 1).astype("bfloat16").T @ x,
        x,
        w,
        chunk=128,
        aligned_copy=aligned_copy,
    )
    assert "fmaf(" not in kernel.get_source()
    assert_rounds(kernel(x, w), function(np, wide(x), wide(w)))


def test_an_epilogue_may_share_the_loop_over_chunks():
    a, b, c = halves(150, 24), halves(24, 32), halves(32, 40)
    kernel = compiled(lambda a, b, c: ops.clip(a @ b, -1, 1) @ c * 2 + 1, a, b, c, chunk=128)
    assert_rounds(kernel(a, b, c), np.clip(wide(a) @ wide(b), -1, 1) @ wide(c) * 2 + 1)
    assert kernel.get_source().count("__global__") == 2


def test_a_deep_sum_in_a_chunk_is_cut_in_pieces():
    x, w = halves(150, 530), halves(530, 16)
    kernel = compiled(lambda x, w: ops.max(x @ w, 1), x, w, chunk=128)
    assert "mma.sync" in kernel.get_source()
    assert "_rf" in kernel.get_source()
    assert_rounds(kernel(x, w), (wide(x) @ wide(w)).max(1))


@pytest.mark.parametrize(
    "knobs",
    [
        {"tile_rows": 128, "tile_columns": 128, "warp_rows": 64, "warp_columns": 64, "tile_depth": 64},
        {"tile_rows": 16, "tile_columns": 16, "tile_depth": 16, "stages": 1, "group": 4},
        {"tile_rows": 64, "tile_columns": 32, "tile_depth": 16, "padded": True},
        slow({"tile_rows": 128, "tile_columns": 256, "warp_rows": 64, "warp_columns": 64, "stages": 4}),
        slow({"tile_rows": 256, "tile_columns": 256, "warp_rows": 16, "tile_depth": 128, "stages": 5}),
        slow({"tile_rows": 32, "tile_columns": 64, "warp_rows": 64, "warp_columns": 16, "stages": 2}),
    ],
    ids=lambda knobs: "-".join(map(str, knobs.values())),
)
def test_the_knobs_do_not_change_the_result(knobs):
    check(lambda a, b: a @ b, halves(150, 264), halves(264, 136), **knobs)


def test_other_products_stay_off_tensor_cores():
    a, b = halves(32, 32), halves(32, 32)
    kernels = [
        compiled(lambda a, b: a @ b, a.astype("float32"), b.astype("float32")),
        compiled(lambda a, b: a @ b, a, b.astype("float16")),
        compiled(lambda a, b: ops.exp(a) @ b, a.astype("float32"), b),
        compiled(lambda a, b: a @ b, a, b, tensor_cores=False),
        compiled(lambda a, b: a @ b, a, b, target="cuda -emulate -arch=sm_75"),
    ]
    assert not any("mma" in kernel.get_source() for kernel in kernels)


def test_each_block_reads_its_slabs_once_in_vectors_of_16_bytes():
    a, b = halves(128, 256), halves(256, 64)
    kernel = compiled(lambda a, b: a @ b, a, b, target=EMULATED, tile_rows=64, tile_columns=64)
    traffic = kernel.traffic(a, b)
    assert traffic.bytes_read == a.nbytes + 2 * b.nbytes
    assert all(set(traffic[each.name].reads.widths) == {16} for each in kernel.signature.parameters[:2])


def test_the_idle_blocks_of_a_short_last_chunk_read_nothing():
    a, b = halves(160, 32), halves(32, 32)
    kernel = compiled(lambda a, b: ops.max(a @ b, 1), a, b, target=EMULATED, chunk=128, tile_rows=32)
    weights = kernel.signature.parameters[1].name
    assert kernel.traffic(a, b)[weights].reads.bytes == 160 // 32 * b.nbytes


@pytest.mark.parametrize("arch", [90, slow(80), slow(86), slow(100)])
def test_a_large_product_keeps_its_accumulators_in_registers(arch):
    pytest.importorskip("cuda.bindings")
    a, b = (te.placeholder((4096, 4096), "bfloat16") for _ in "ab")
    c, target = ops.maximum(a @ b, 0), f"cuda -emulate -arch=sm_{arch}"
    kernel = build(te.auto_schedule(c, target), [a, b, c], target)
    (used,) = kernel.resources.values()
    assert used.spill_bytes == used.stack_bytes == 0
    assert "mma.sync.aligned.m16n8k16" in kernel.get_source("ptx")


def test_an_epilogue_takes_a_product_with_several_axes_of_each_kind():
    subscripts, a, b = "bse,bshd->ehd", halves(2, 24, 40), halves(2, 24, 3, 32)
    check(
        lambda a, b: ops.einsum(subscripts, a, b) * 2,
        a,
        b,
        reference=lambda a, b: np.einsum(subscripts, a, b) * 2,
    )


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda xp, z: xp.logsumexp(z / 2, 1), id="a temperature"),
        pytest.param(lambda xp, z: xp.where(z > 0, z * z, 0), id="a choice for each element"),
        slow(lambda xp, z: xp.logsumexp(z[:20], 1) - xp.logsumexp(z[20:], 1)),
        slow(lambda xp, z: xp.logsumexp(z[:-1].reshape(3, 13, 24), 2)),
    ],
)
def test_both_gradients_of_a_loss_of_a_product_use_tensor_cores_too(loss):
    arrays = halves(40, 32), halves(24, 32)
    step = te.value_and_grad(lambda x, w: loss(ops, x @ w.T).sum(), (0, 1))
    program = te.jit(step, target=CUDA).program(*arrays)
    assert str(program.schedule().trace).count("tensorize") == 3
    x, w = (torch.tensor(wide(each), requires_grad=True) for each in arrays)
    gradients = torch.autograd.grad(loss(torch, x @ w.T).sum(), (x, w))
    for result, expected in zip(program.build()(*arrays)[1:], gradients, strict=True):
        assert np.linalg.norm(wide(result) - expected.numpy()) < 2**-7 * expected.norm()
