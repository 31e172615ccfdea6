"""tedsl's errors, in classes that PyTorch's users already catch."""

from __future__ import annotations

from tedsl.errors import BoundsError, DTypeError, ShapeError


class TorchShapeError(ShapeError, RuntimeError):
    """PyTorch raises ``ValueError`` for a check made in Python, and mostly ``RuntimeError`` in C++."""


class TorchDTypeError(DTypeError, NotImplementedError):
    """PyTorch raises ``TypeError`` for a wrong object, and for a wrong dtype one of the ``RuntimeError``s."""


class TorchBoundsError(BoundsError, RuntimeError):
    """PyTorch raises ``IndexError`` for a bad label in some losses, and ``RuntimeError`` in others."""


TRANSLATIONS = {ShapeError: TorchShapeError, DTypeError: TorchDTypeError, BoundsError: TorchBoundsError}


def translated(error: Exception) -> Exception:
    kind = next(theirs for ours, theirs in TRANSLATIONS.items() if isinstance(error, ours))
    return kind(*error.args).with_traceback(error.__traceback__)
