"""Strided inputs are read in place."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tedsl as te
import tedsl.torch as T
from tedsl import ops
from tedsl.runtime import staging

WHOLE = np.random.default_rng(0).standard_normal((7, 34, 520)).astype(np.float32)
SLOW = pytest.mark.slow
VIEWS = [
    pytest.param(WHOLE[:, :-1], id="all but the last"),
    pytest.param(WHOLE[1:, 1:, 3:-5].transpose(1, 0, 2), id="a transposed box"),
    pytest.param(np.broadcast_to(WHOLE[0, :, None], (34, 5, 520))[::-1], id="expanded and reversed"),
    pytest.param(WHOLE[::2, :, ::3], id="steps", marks=SLOW),
    pytest.param(WHOLE.T, id="transposed", marks=SLOW),
    pytest.param(WHOLE.reshape(7, 34, 260, 2)[..., 1], id="one channel", marks=SLOW),
    pytest.param(np.broadcast_to(WHOLE[0, 0, :1], WHOLE.shape), id="one number", marks=SLOW),
]


@pytest.fixture(autouse=True)
def no_copies(monkeypatch):
    conforms = staging.conforms

    def checked(array):
        assert conforms(array) or array.nbytes < 2**16, "a large array would be copied"
        return conforms(array)

    monkeypatch.setattr(staging, "conforms", checked)


def total(x):
    return ops.sum(ops.logsumexp(x, axis=-1))


def assert_total_and_gradient(results, x):
    weights = np.exp(x.astype(np.float64))
    sums = weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(results[0], np.log(sums).sum(), rtol=1e-5)
    np.testing.assert_allclose(results[1], weights / sums, rtol=1e-4)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_its_value_and_a_gradient_of_its_own_shape(view):
    assert_total_and_gradient(te.jit(te.value_and_grad(total))(view), view)


def test_cuda_kernels_read_in_place_too():
    step = te.jit(te.value_and_grad(total), target="cuda -emulate")
    for view in WHOLE[:2, 1:], WHOLE[:2, :-1]:  # The second has its offset as an argument.
        assert_total_and_gradient(step(view), view)


def test_a_call_allocates_nothing_of_the_inputs_size():
    step, view = te.jit(total), WHOLE[:, 1:]
    step(view)
    tracemalloc.start()
    step(view)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < view.nbytes / 10


def test_changing_sizes_and_offsets_share_a_few_kernels():
    step, counts = te.jit(lambda x: ops.sum(x, axis=-1)), []
    for length in range(20, 34):
        view = WHOLE[: 3 + length % 4, :length].copy()[:, 1 + length % 3 :]
        np.testing.assert_allclose(step(view), view.sum(-1), atol=1e-4)
        counts.append(step.compile_count)
    assert counts[-1] == counts[6] <= 6


def test_a_donated_slice_leaves_its_array_alone():
    whole = WHOLE.copy()
    assert np.array_equal(te.jit(lambda x: -x, donate_argnums=0)(whole[:, 1:]), -WHOLE[:, 1:])
    assert np.array_equal(whole, WHOLE)


def test_a_bad_label_is_placed_by_the_views_own_indices():
    labels = np.zeros((9000, 3), np.int64)[:, 1]
    labels[77] = 5
    with pytest.raises(
        te.BoundsError, match=r"index 5, from 'targets'\[77\].* axis 1 of 'predictions'.* extent is 4"
    ):
        te.jit(te.nn.nll_loss)(np.zeros((9000, 6), np.float32)[:, 2:], labels)


@pytest.mark.parametrize(
    "dtype, reduction", [(torch.float32, "mean"), pytest.param(torch.bfloat16, "none", marks=SLOW)]
)
def test_a_next_token_loss_reads_pytorchs_slices_in_place(dtype, reduction):
    labels = torch.randint(520, (7, 34), generator=torch.Generator().manual_seed(0))
    results = []
    for loss, own in (T.cross_entropy, dtype), (F.cross_entropy, torch.float32):
        logits = torch.from_numpy(WHOLE).to(dtype).to(own).requires_grad_()
        value = loss(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction=reduction)
        results.append([value.to(dtype), torch.autograd.grad(value.sum(), logits)[0].to(dtype)])
    torch.testing.assert_close(*results)


def test_jit_reads_a_tensor_in_place_up_to_the_end_of_its_storage():
    view = torch.from_numpy(WHOLE)[:, 1:]
    assert_total_and_gradient([each.numpy() for each in te.jit(te.value_and_grad(total))(view)], WHOLE[:, 1:])
