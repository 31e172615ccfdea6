"""The pytest plugin, which installing tedsl registers."""

from __future__ import annotations

import pytest

from tedsl.testing._targets import STANDARD_TARGETS, why_unavailable


@pytest.fixture(params=STANDARD_TARGETS, ids=lambda name: name.replace(" ", ""))
def target(request: pytest.FixtureRequest) -> str:
    """Run a test with "llvm", "cuda -emulate" and "cuda", skipping those that this machine lacks."""
    reason = why_unavailable(request.param)
    if reason is not None:
        pytest.skip(f"{request.param}: {reason}")
    return str(request.param)
