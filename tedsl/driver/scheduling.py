"""``auto_schedule``: a tuning record if there is one, then a template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tedsl.driver.targets import resolve_target
from tedsl.lang.graph import as_operations
from tedsl.lang.tensor import Tensor
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule


def auto_schedule(outputs: Any, target: str | Target = "llvm", *, rewrites: Any = True) -> Schedule:
    """Return a fast schedule for ``outputs``, made of the public primitives.

    ``rewrites=False`` turns off the algebraic rewrites, such as the online softmax.
    """
    from tedsl.schedules.templates import apply_template

    as_operations(outputs)
    listed = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    tensors = [tensor for each in listed for tensor in ([each] if isinstance(each, Tensor) else each.outputs)]
    resolved = resolve_target(target)
    return apply_template(tensors, resolved, choices=recorded_choices(tensors, resolved), rewrites=rewrites)


def recorded_choices(outputs: Sequence[Tensor], target: Target) -> Mapping[str, Any] | None:
    """Return the template's choices that tuning found best for this computation, if any.

    ``auto_schedule`` and ``jit`` both ask here, ``jit`` before it looks in the disk cache.
    """
    return None
