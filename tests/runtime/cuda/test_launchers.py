"""Runs on_fake_driver.py, once for each launcher."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tedsl.runtime.cuda.emulator.core import load_core

NO_PYCUDA = importlib.util.find_spec("pycuda") is None and not os.environ.get("CI")


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param("not pycuda", id="cuda-bindings"),
        pytest.param("pycuda", marks=pytest.mark.skipif(NO_PYCUDA, reason="run .ci/install-pycuda")),
    ],
)
def test_the_launcher_runs_end_to_end_on_the_fake_driver(selection):
    load_core()  # With --noconftest the child shares this cache, and need not build the core again.
    cases = Path(__file__).with_name("on_fake_driver.py")
    options = ["-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-k", selection]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, cases],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
