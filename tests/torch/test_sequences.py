"""The sequence losses on PyTorch's tensors."""

import pytest
import torch
import torch.nn.functional as F

import tedsl.torch as T
from tests.nn.sequences import MAIN

torch.manual_seed(0)
LOG_PROBS = torch.randn(6, 3, 5, dtype=torch.float64).log_softmax(2)


def loss_and_gradient(function, first, *others, **options):
    first = first.detach().requires_grad_()
    loss = function(first, *others, **options)
    return loss, *torch.autograd.grad(loss, first, torch.full_like(loss, 0.7))


def assert_as_pytorchs(ours, *arguments, **options):
    results = (loss_and_gradient(each, *arguments, **options) for each in (ours, F.ctc_loss))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.slow
def test_the_module_takes_labels_in_one_row_and_gives_nan_where_pytorch_does():
    assert_as_pytorchs(T.CTCLoss(), LOG_PROBS, torch.tensor([1, 2, 3, 3, 3, 4]).int(), (6, 4, 5), [2, 3, 1])


@pytest.mark.slow
def test_ctc_takes_one_sample():
    assert_as_pytorchs(T.ctc_loss, LOG_PROBS[:, 0], torch.tensor([1, 1]), torch.tensor(5), torch.tensor(2))


@pytest.mark.slow
def test_ctc_passes_pytorchs_own_samples():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.ctc_loss")
    samples = list(info.sample_inputs("cpu", torch.float64))
    assert samples
    for sample in samples:
        assert_as_pytorchs(T.ctc_loss, sample.input, *sample.args, **sample.kwargs)


def test_lengths_that_do_not_add_up_are_refused():
    with pytest.raises(RuntimeError, match=r"4 labels in one row, but target_lengths is \[2, 2, 1\]"):
        T.ctc_loss(LOG_PROBS, torch.tensor([1, 2, 3, 4]), [6, 6, 6], [2, 2, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "ours, case",
    [
        (T.rnnt_loss, MAIN[1]),
        (T.crf_loss, MAIN[2]),
        (lambda x, y, *rest, **o: T.soft_dtw(x, y, 0.7, *rest, **o), MAIN[3]),
    ],
    ids=["rnnt", "crf", "soft-dtw"],
)
def test_the_other_losses_match_their_definitions(ours, case):
    tensors = [torch.tensor(each) for each in case.inputs]
    torch.testing.assert_close(
        loss_and_gradient(ours, *tensors, reduction="none"), loss_and_gradient(case.theirs, *tensors)
    )


@pytest.mark.slow
def test_ctc_compiles_whole():
    compiled = torch.compile(T.ctc_loss, fullgraph=True, backend="aot_eager")
    assert_as_pytorchs(compiled, LOG_PROBS, torch.tensor([[1, 2], [3, 3], [4, 1]]), [6, 4, 5], [2, 2, 1])
