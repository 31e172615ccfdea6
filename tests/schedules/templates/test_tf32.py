"""float32 products on tensor cores, where the target allows TF32."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.torch._formulas import allows_tf32
from tests.devices import CUDA
from tests.schedules.templates.test_tensor_cores import compiled, slow

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error")]
TF32 = f"{CUDA} -tf32"


def whole(*shape):
    return np.random.default_rng(shape).integers(-40, 41, shape).astype("float32")


@pytest.mark.parametrize(
    ("subscripts", "sizes", "knobs"),
    [
        ("ik,kj->ij", (40, 24, 68), {}),
        ("ki,jk->ij", (33, 17, 67), {}),
        slow("ik,jk->ij", (72, 88, 400), {"tile_depth": 16}),
        slow("ik,jk->ij", (72, 88, 200), {"padded": True}),
        slow("ki,kj->ij", (72, 88, 200), {"tile_rows": 256, "tile_columns": 256, "tile_depth": 128}),
    ],
)
def test_each_layout_is_right_past_the_edges_of_the_tiles(subscripts, sizes, knobs):
    extents = dict(zip("ijk", sizes, strict=True))
    a, b = (whole(*(extents[axis] for axis in term)) for term in subscripts[:5].split(","))
    kernel = compiled(lambda a, b: ops.maximum(ops.einsum(subscripts, a, b), 0), a, b, target=TF32, **knobs)
    assert "m16n8k8.row.col.f32.tf32" in kernel.get_source()
    np.testing.assert_array_equal(kernel(a, b), np.maximum(np.einsum(subscripts, a, b), 0))


def test_factors_round_to_ten_bits_and_keep_their_range():
    given = [1 + 2**-12, 1 + 2**-11, -1 - 2**-11, 1 + 2**-10, 2.0**100, 2.0**-100, np.inf, np.nan]
    rounded = [1, 1 + 2**-10, -1 - 2**-10, 1 + 2**-10, 2.0**100, 2.0**-100, np.inf, np.nan]
    a, b = np.zeros((8, 16), "float32"), np.ones((16, 8), "float32")
    a[:, 3] = given
    np.testing.assert_array_equal(compiled(ops.matmul, a, b, target=TF32)(a, b)[:, 0], np.float32(rounded))


def test_float32_stays_float32_unless_the_target_allows_it():
    a, b = te.placeholder((64, 64)), te.placeholder((64, 64))
    c = a @ b
    for target in "cuda -emulate", "cuda -emulate -arch=sm_75 -tf32":
        assert "tensorize" not in str(te.auto_schedule(c, target).trace)
    trace = te.Trace.from_json(te.auto_schedule(c, TF32).trace.to_json())
    assert 'intrinsic("mma.m16n8k8")' in str(te.lower(trace.replay([c]), [a, b, c], target=TF32))
    with pytest.raises(te.ScheduleError, match="needs a GPU from sm_80 on, with -tf32"):
        te.build(trace.replay([c]), [a, b, c], "cuda -emulate")


@pytest.mark.slow
def test_a_loss_and_its_gradients_are_as_near_as_ten_bits_allow():
    numbers = np.random.default_rng(0)
    x, w = (numbers.normal(size=shape).astype("float32") / 3 for shape in ((40, 36), (70, 36)))
    step = te.value_and_grad(lambda x, w, y: te.nn.softmax_cross_entropy(x @ w.T, y), argnums=(0, 1))
    arrays = x, w, numbers.integers(0, 70, 40)
    fast = te.jit(step, target=TF32)
    large = te.placeholder((1024, 512)), te.placeholder((2048, 512)), te.placeholder((1024,), "int64")
    assert str(fast.program(*large).schedule().trace).count("mma.m16n8k8") == 3
    assert "mma.m16n8k8" in str(fast.program(*arrays).schedule().trace)
    (loss, gradients), (expected, references) = fast(*arrays), te.jit(step)(*arrays)
    np.testing.assert_allclose(loss, expected, rtol=1e-3)
    for found, wanted in zip(gradients, references, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3 * np.abs(wanted).max())


def test_pytorch_operators_follow_its_setting():
    before = torch.get_float32_matmul_precision()
    try:
        for precision, allowed in ("high", True), ("highest", False), ("medium", True):
            torch.set_float32_matmul_precision(precision)
            assert allows_tf32() is allowed
    finally:
        torch.set_float32_matmul_precision(before)
