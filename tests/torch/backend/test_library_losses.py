"""Other libraries' losses run unchanged. benchmarks/cases/library_losses.py says what to install."""

import pytest
import torch

from benchmarks.cases.library_losses import CASES, Draw
from tedsl.torch.backend.explain import Explainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("name", CASES)]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def check(name, size, backend, **options):
    results = []
    for is_compiled in True, False:
        try:
            loss, args = CASES[name](size)
        except ModuleNotFoundError as error:
            pytest.skip(f"{error.name} is not installed")
        torch.manual_seed(0)
        value = (torch.compile(loss, backend=backend, options=options) if is_compiled else loss)(*args)
        results.append([value.detach(), *torch.autograd.grad(value, [x for x in args if x.requires_grad])])
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    report = backend.explanation()
    assert not [each for each in report.left if "failed" in each.reason], str(report)
    return report


def test_a_small_loss_matches_pytorch_as_its_batch_grows(name, monkeypatch):
    def grown(draw, small, real):
        """A shape starts with the batch. Of the single numbers, the larger ones are batches too."""
        if isinstance(small, tuple):
            return factor * small[0], *small[1:]
        return factor * small if small > 8 else small

    monkeypatch.setattr(Draw, "__call__", grown)
    backend = Explainer()
    for factor in 1, 2, 3:  # noqa: B007
        report = check(name, "small", backend, everything=True)
        assert report.kernels or not report.graphs  # Dynamo gives up on a loop that branches on data.


def test_a_loss_matches_pytorch_at_its_real_size(name):
    check(name, "real", Explainer())
