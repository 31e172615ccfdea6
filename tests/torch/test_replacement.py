"""tedsl.torch in the place of torch.nn.functional."""

import pytest
import torch

import tedsl.torch as F
from tedsl import ops
from tedsl.torch._formulas import Formula


def test_every_name_of_pytorchs_is_there():
    assert all(hasattr(F, name) for name in dir(torch.nn.functional) if not name.startswith("_"))
    assert F.softmax is torch.nn.functional.softmax and "pad" in dir(F)
    with pytest.raises(AttributeError, match="sofmax"):
        _ = F.sofmax


def test_the_fused_output_layer_takes_batches_of_sequences():
    hidden, weight, labels = torch.randn(2, 3, 4), torch.randn(5, 4), torch.randint(5, (2, 3))
    expected = torch.nn.functional.cross_entropy((hidden @ weight.T).mT, labels, reduction="none")
    torch.testing.assert_close(F.linear_cross_entropy(hidden, weight, labels, reduction="none"), expected)
    with pytest.raises(ValueError, match=r"a target for each of \(2, 3\)"):
        F.linear_cross_entropy(hidden, weight, labels.T)


def test_vmap_launches_one_kernel(monkeypatch):
    launches, run = [], Formula.run
    monkeypatch.setattr(Formula, "run", lambda *args: launches.append(0) or run(*args))
    x, w = torch.randn(3, 6), torch.randn(3)
    actual = torch.vmap(F.op(lambda x, w, t: ops.softmax(x * w * t)), (1, None, None))(x, w, 0.5)
    torch.testing.assert_close(actual, (x.T * w * 0.5).softmax(1))
    assert len(launches) == 1
