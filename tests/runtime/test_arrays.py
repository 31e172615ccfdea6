import array

import ml_dtypes
import numpy as np
import pytest

from tedsl import DTypeError, ShapeError, TargetError
from tedsl.runtime.arrays import host_view
from tests.runtime.probes import flip_signs, scaled_gather

NEEDS_VERSIONED_DLPACK = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="this NumPy imports every DLPack array read-only"
)
VALUES = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


class OnlyDlpack:
    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


@NEEDS_VERSIONED_DLPACK
def test_buffers_and_dlpack_arrays_are_used_in_place():
    y, u = array.array("f", [0, 0]), np.zeros(2, np.int64)
    scaled_gather()(memoryview(VALUES[1]), array.array("q", [2, 0]), 1.0, y, OnlyDlpack(u))
    assert (list(y), list(u)) == ([6, 4], [2, 0])


@NEEDS_VERSIONED_DLPACK
def test_an_output_that_dlpack_hands_over_as_a_copy_is_refused():
    class Copying(OnlyDlpack):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options | {"copy": True})

    assert flip_signs()(Copying(VALUES)).tolist() == (-VALUES).tolist()
    with pytest.raises(ShapeError, match="read-only"):
        flip_signs()(VALUES, Copying(np.zeros_like(VALUES)))


def test_an_array_on_another_device_is_refused():
    with pytest.raises(TargetError, match="'x' is in GPU memory"):
        flip_signs()(OnlyDlpack(VALUES, (2, 0)))
    with pytest.raises(DTypeError, match=r"'x' .* device type 8"):
        flip_signs()(OnlyDlpack(VALUES, (8, 0)))


def test_bfloat16_is_told_from_other_16_bit_types():
    flip = flip_signs("bfloat16", 16)
    for _ in range(2):
        result = flip(VALUES.astype(ml_dtypes.bfloat16))
        assert result.dtype == ml_dtypes.bfloat16 and result.tolist() == (-VALUES).tolist()
    with pytest.raises(DTypeError, match="must be bfloat16, but is float16"):
        flip(VALUES.astype("float16"))


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("bfloat16", 16)])
def test_pytorch_tensors_go_in_without_a_copy_and_come_out(dtype, bits):
    torch = pytest.importorskip("torch")
    flip = flip_signs(dtype, bits)
    x = torch.tensor(VALUES, dtype=getattr(torch, dtype), requires_grad=True)
    assert host_view(x, "x").ctypes.data == host_view(OnlyDlpack(x.detach()), "x").ctypes.data == x.data_ptr()
    assert flip(OnlyDlpack(x.detach())).tolist() == (-VALUES).tolist()
    for tensor in x, x, x.T.contiguous().T, torch._neg_view(-x):
        result = flip(tensor)
        assert result.dtype == x.dtype and torch.equal(result, -x)
    output = torch.zeros_like(x)
    assert flip(x, output) is output and torch.equal(output, -x)


def test_a_tensors_storage_can_still_be_freed_and_is_then_refused():
    torch = pytest.importorskip("torch")
    x = torch.ones(3, 3)
    rows = x[1:]
    assert flip_signs()(x).sum() == -9
    x.untyped_storage().resize_(0)
    for tensor in x, rows:
        with pytest.raises(DTypeError, match=r"'x' .* its storage was freed"):
            flip_signs()(tensor)


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("bfloat16", 16)])
def test_a_result_in_a_donated_tensor_follows_its_storage(dtype, bits):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES, dtype=getattr(torch, dtype))
    result = flip_signs(dtype, bits, overwrites=0)(x)
    x.untyped_storage().resize_(1 << 20)
    assert result.data_ptr() == x.data_ptr() and result.tolist() == (-VALUES).tolist()


def test_tensors_that_are_not_plain_host_memory_are_refused():
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES)
    for tensor, cause in (
        (x.to("meta"), "meta"),
        (x.to_sparse(), "dense"),
        (x.to(torch.float8_e5m2), "float8"),
    ):
        with pytest.raises(DTypeError, match=f"'x' .*{cause}"):
            flip_signs()(tensor)


@NEEDS_VERSIONED_DLPACK
def test_a_capsule_that_has_been_used_is_refused():
    class Stale(OnlyDlpack):
        def __dlpack__(self, **options):
            return capsule

    capsule = VALUES.__dlpack__(max_version=(1, 0))
    assert flip_signs()(Stale(VALUES)).tolist() == (-VALUES).tolist()
    with pytest.raises(DTypeError, match=r"'x' .* has been used"):
        flip_signs()(Stale(VALUES))


def test_autograd_notices_that_a_kernel_wrote_over_a_saved_tensor():
    torch = pytest.importorskip("torch")
    saved = torch.ones(2, 3, requires_grad=True).exp()
    flip_signs(overwrites=0)(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("bfloat16", 16)])
def test_jax_arrays_go_in_without_a_copy_and_are_never_written(dtype, bits):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(VALUES, dtype)
    assert host_view(x, "x").ctypes.data == x.unsafe_buffer_pointer()
    result = flip_signs(dtype, bits, overwrites=0)(x)
    assert isinstance(result, jax.Array) and result.tolist() == (-VALUES).tolist()
    assert x.tolist() == VALUES.tolist()
    with pytest.raises(ShapeError, match="read-only"):
        flip_signs(dtype, bits)(x, result)
