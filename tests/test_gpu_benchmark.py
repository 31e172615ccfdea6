"""What of the GPU benchmark can be exercised without a GPU."""

import pytest
import torch

from benchmarks import gpu


def test_the_steps_run_and_pass_their_check(capsys):
    gpu.main(["--rehearse", "--shapes", "3x50", "--only", "tedsl", "PyTorch", "copy"])
    assert capsys.readouterr().out.count("is ready for 3x50") == 3


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    monkeypatch.setattr(gpu, "_step", lambda name, x, t: lambda: (torch.tensor(1.0), torch.zeros_like(x)))
    with pytest.raises(AssertionError, match="not close"):
        gpu.prepare("tedsl", ((3, 50), "float32", "cpu"))


def test_the_report_counts_one_read_and_one_write():
    batches = {"tedsl": 0.02, "PyTorch": 0.06, "torch.compile": 0.03, "copy": 0.018}
    row = gpu.report([(1000, 250_000)], [batches], 4, 4.0).splitlines()[-1]
    assert row == "| 1000x250000 | 1 ms | 2.00 | 50% | 3.00 | 1.50 | 0.90 |"
