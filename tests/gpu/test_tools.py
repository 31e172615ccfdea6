"""The tuner and the command line on a GPU."""

import json
import subprocess
import sys

import pytest
import torch

import tedsl as te

pytestmark = pytest.mark.gpu


def test_the_tuner_times_candidates_and_its_winner_is_right(tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setenv("TEDSL_RECORDS", str(tmp_path / "records.sqlite"))
    x = torch.randn(512, 4096, device="cuda")
    softmax = te.jit(te.ops.softmax)
    tuning = te.tune(softmax, x, trials=4, timeout=60)
    assert sum(trial.seconds is not None for trial in tuning.trials) >= 2
    torch.testing.assert_close(softmax(x), x.softmax(-1))


def test_bench_times_a_kernel_and_its_memory_floor():
    command = [sys.executable, "-m", "tedsl", "bench", "exp", "f32:1024,1024", "--target", "cuda", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["seconds"] > 0
    assert found["floor_seconds"] > 0
