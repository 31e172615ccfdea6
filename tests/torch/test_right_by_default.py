"""Short programs of the kind that a tracing compiler gets silently wrong."""

import numpy as np
import pytest
import torch

import tedsl as te
import tedsl.torch as F
from tedsl import ops


def test_old_and_new_sizes_both_see_a_changed_setting():
    cfg = {"T": 1.0}
    tempered = te.jit(lambda x: ops.mean(x / cfg["T"]))
    assert tempered(np.ones(4)) == 1
    cfg["T"] = 2
    assert tempered(np.ones(4)) == tempered(np.ones(5)) == 0.5


def test_a_power_of_the_batch_size_does_not_wrap():
    scaled = te.jit(lambda x: ops.sum(x) / x.shape[0] ** 4)
    for n in (3, 4, 60000):
        assert scaled(np.ones(n)) == pytest.approx(n**-3, rel=1e-12, abs=0)


def test_a_step_schedule_counts_its_milestones():
    decayed = te.jit(lambda x, epoch: x * 0.1 ** ((epoch >= 30) + (epoch >= 60)))
    assert [decayed(np.ones(1), each)[0] for each in (10.0, 40.0, 70.0)] == pytest.approx([1, 0.1, 0.01])


def test_transposing_a_matrix_by_two_axes_names_what_to_write():
    with pytest.raises(te.ShapeError, match="swapaxes"):
        te.jit(lambda x: x.transpose(0, 1))(np.ones((2, 3)))


def test_smoothing_out_of_range_in_a_tensor_is_refused():
    with pytest.raises(te.ShapeError, match="label_smoothing"):
        F.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]), label_smoothing=torch.tensor(1.5))


@pytest.mark.slow
def test_sequence_lengths_share_the_kernels_of_cross_entropy(monkeypatch):
    from tedsl.torch._formulas import Formula

    compiled, compile = [], Formula._compile
    monkeypatch.setattr(Formula, "_compile", lambda *args: compiled.append(1) or compile(*args))
    for length in range(10, 30):
        logits, labels = torch.randn(4, 50, length), torch.randint(50, (4, length))
        expected = torch.nn.functional.cross_entropy(logits, labels)
        torch.testing.assert_close(F.cross_entropy(logits, labels), expected)
    assert len(compiled) <= 3


@pytest.mark.parametrize("base", [np.e, 0.5])
def test_a_power_of_a_constant_is_stabilised_as_an_exponential(base):
    x = torch.tensor([[0.0, 200, 3], [-300, -200, -500]], dtype=torch.float64, requires_grad=True)
    expected = (x * np.log(base)).logsumexp(1).sum()
    found = te.jit(te.value_and_grad(lambda x: ops.log((base**x).sum(1)).sum()))(x.detach().float())
    torch.testing.assert_close(found, (expected.float(), torch.autograd.grad(expected, x)[0].float()))
