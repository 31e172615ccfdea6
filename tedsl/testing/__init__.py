"""Check functions and their gradients against references and finite differences, on every target."""

from __future__ import annotations

import sys
from typing import Any

from tedsl.testing._checks import check_function, check_grad, check_numerical_grads
from tedsl.testing._targets import available_targets

__all__ = ["available_targets", "check_function", "check_grad", "check_numerical_grads"]


def __getattr__(name: str) -> Any:
    if name != "target":
        raise AttributeError(f"module 'tedsl.testing' has no attribute {name!r}")
    from tedsl.testing.plugin import target  # Only the fixture needs pytest.

    return target


def __dir__() -> list[str]:
    # pytest finds a plugin's fixtures through dir().
    return [*__all__, "target"] if "pytest" in sys.modules else list(__all__)
