"""CTC, the RNN transducer, the linear-chain CRF and soft-DTW."""

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import nn, ops
from tests.autodiff.reference import assert_matches_differences
from tests.devices import CUDA
from tests.nn.sequences import EDGES, MAIN, transducer
from tests.ops.harness import compare, run, uniform

by_name = {"ids": lambda case: case.name}


@pytest.mark.parametrize("case", MAIN + EDGES, **by_name)
def test_a_sequence_loss_matches_its_definition(case):
    compare([case], "float64")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CUDA])
@pytest.mark.parametrize("case", MAIN + EDGES, **by_name)
def test_a_sequence_loss_runs_on_each_target(case, target):
    compare([case], "float64", target)
    compare([case], "bfloat16", target, symbolic=True)


@pytest.mark.parametrize(
    "case", [MAIN[3], *(pytest.param(each, marks=pytest.mark.slow) for each in MAIN[:3])], **by_name
)
def test_a_sequence_loss_has_a_second_derivative(case):
    assert_matches_differences(te.grad(lambda *xs: ops.sum(case.ours(*xs) ** 2)), *case.inputs)


def test_ctc_has_the_true_slope_in_its_log_probabilities():
    assert_matches_differences(nn.ctc_loss, *MAIN[0].inputs)


@pytest.mark.parametrize(
    "case, padding",
    [(MAIN[0], np.s_[5:, 1]), (MAIN[1], np.s_[2, :, 1:]), (MAIN[2], np.s_[3, 2:]), (MAIN[3], np.s_[1, 1:])],
    ids=[case.name for case in MAIN],
)
def test_nan_past_a_length_changes_nothing(case, padding):
    first, *rest = case.inputs
    spoilt = first.copy()
    spoilt[padding] = np.nan
    for got, clean in zip(*(run(case.ours, x, *rest, grad=True) for x in (spoilt, first)), strict=True):
        np.testing.assert_array_equal(got, clean)


def test_the_transducer_clamps_each_samples_gradient_before_the_mean():
    logits, *rest = MAIN[1].inputs
    leaf = torch.tensor(logits, requires_grad=True)
    transducer(leaf, *rest).sum().backward()
    _, gradient = run(lambda *xs: nn.rnnt_loss(*xs, clamp=0.1), logits, *rest, grad=True)
    np.testing.assert_allclose(gradient, leaf.grad.clamp(-0.1, 0.1) / 3, atol=1e-12)


def test_the_transducer_cannot_emit_without_a_frame():
    inputs = uniform(2, 2, 2, 3), np.ones((2, 1), "int64"), np.array([0, 0]), np.array([0, 1])
    assert run(lambda *xs: nn.rnnt_loss(*xs, reduction="none"), *inputs).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    "case, position, value",
    [(MAIN[0], 1, 5), (MAIN[0], 2, 8), (MAIN[0], 3, 4), (MAIN[0], 3, -1), (MAIN[1], 1, 6), (MAIN[1], 2, 6),
     (MAIN[2], 1, 9), (MAIN[2], 3, 4), (MAIN[2], 3, -1), (MAIN[3], 3, 5)],
)  # fmt: skip
def test_a_label_or_a_length_out_of_range_is_reported(case, position, value):
    inputs = [each.copy() for each in case.inputs]
    inputs[position].flat[0] = value
    with pytest.raises(te.BoundsError, match=rf"x{position}\[0"):
        run(case.ours, *inputs)
