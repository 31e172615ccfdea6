"""``auto_schedule``: a tuning record if there is one, then a template."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tedsl.driver.targets import resolve_target
from tedsl.errors import ScheduleError, located
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.graph import as_operations
from tedsl.lang.tensor import Tensor
from tedsl.runtime.cache import make_key
from tedsl.runtime.records import records_path
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule

_Result = TypeVar("_Result")


def auto_schedule(
    outputs: Any, target: str | Target = "llvm", *, rewrites: Any = True, memory_budget: int | None = None
) -> Schedule:
    """Return a fast schedule for ``outputs``, made of the public primitives.

    ``rewrites=False`` turns off the algebraic rewrites, such as the online softmax. ``memory_budget`` is
    the bytes that intermediate tensors may take: to keep to it, large ones are computed in chunks, or again.
    """
    from tedsl.driver.self_check import WITHOUT_MATRIX_INSTRUCTIONS, is_distrusted
    from tedsl.schedules.templates import apply_template

    as_operations(outputs)
    listed = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    tensors = [tensor for each in listed for tensor in ([each] if isinstance(each, Tensor) else each.outputs)]
    resolved = resolve_target(target)
    budget = checked_budget(memory_budget)
    recorded = recorded_choices(lambda: computation_key(tensors, rewrites, (), budget), resolved)

    def scheduled(choices: Mapping[str, Any]) -> Schedule:
        return apply_template(tensors, resolved, choices=choices, rewrites=rewrites, memory_budget=budget)

    schedule = or_default(recorded, scheduled)
    return scheduled(WITHOUT_MATRIX_INSTRUCTIONS) if is_distrusted(schedule, resolved) else schedule


def checked_budget(budget: Any) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 1 <= float(budget) < 2**63:
        message = f"memory_budget= takes a positive number of bytes, such as 256 * 2**20, not {budget!r}"
        raise ScheduleError(located(message))
    return int(float(budget))


def computation_key(
    outputs: Sequence[Tensor], rewrites: Any, donated: Sequence[Tensor] = (), memory_budget: int | None = None
) -> str:
    """Return what a computation's tuning records are filed under: all that a template sees, but names."""
    allowed = sorted(map(str, rewrites)) if isinstance(rewrites, list | tuple | set | frozenset) else rewrites
    budget = () if memory_budget is None else (str(memory_budget),)
    return make_key(fingerprint(outputs, donated, names=False), ascii(allowed), *budget)


def has_records() -> bool:
    return os.path.exists(records_path())


def recorded_choices(computation: Callable[[], str], target: Target) -> Mapping[str, Any] | None:
    """Return the template's choices that tuning found best for a computation, if any.

    ``jit`` asks here before it looks in the disk cache, so without a records file nothing is worked out.
    """
    if not has_records():
        return None
    from tedsl.runtime.records.lookup import winning_choices

    return winning_choices(computation(), target)


def or_default(recorded: Mapping[str, Any] | None, make: Callable[[Mapping[str, Any]], _Result]) -> _Result:
    """Call ``make`` with the recorded choices. They may predate a change to the template, and now fail."""
    if not recorded:
        return make({})
    try:
        return make(recorded)
    except Exception as error:
        from tedsl.runtime.log import complain

        result = make({})
        cause = str(error).partition("\n")[0]
        complain(f"tedsl is using the default schedule, since the tuned one fails ({cause}); tune it again")
        return result
