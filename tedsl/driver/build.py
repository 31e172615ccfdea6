"""``lower``, ``verify`` and ``build``: from a schedule to a kernel.

The compiler is imported inside the functions, since a kernel from the disk cache needs none of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tedsl.driver.kernels import cached_kernel, compile_function
from tedsl.driver.targets import resolve_target
from tedsl.errors import DTypeError, ScheduleError, located
from tedsl.ir.expr import Var
from tedsl.lang.declare import check_name
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.tensor import PlaceholderOp, Tensor
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.codegen.verify import Finding
    from tedsl.ir.stmt import Function
    from tedsl.schedules.schedule import Schedule


def lower(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    simple_mode: bool = False,
    name: str = "main",
    *,
    target: str | Target | None = None,
) -> Function:
    """Return the loop IR of ``schedule``, which prints as Python-like text.

    ``target`` defaults to ``"cuda"`` if a loop is bound to blocks or threads, and else to ``"llvm"``.
    ``simple_mode`` is accepted for programs written for TVM; the text is always simple.
    """
    from tedsl.codegen.pipeline import lower as lower_schedule
    from tedsl.schedules.threads import VIRTUAL

    args = _checked(schedule, args)
    if target is None:
        bound = {thread for stage in schedule.stages for thread in stage._threads.values()}
        target = "cuda" if bound - {VIRTUAL} else "llvm"
    return lower_schedule(schedule, args, resolve_target(target), name=check_name(name))


def verify(schedule: Schedule, args: Sequence[Tensor | Var], target: str | Target = "llvm") -> list[Finding]:
    """Return a ``Finding`` for each reason why ``build`` would refuse ``schedule``, or an empty list."""
    from tedsl.driver.verification import findings_of

    return findings_of(schedule, _checked(schedule, args), resolve_target(target))


def build(
    schedule: Schedule, args: Sequence[Tensor | Var], target: str | Target = "llvm", name: str = "main"
) -> Kernel:
    """Verify and compile ``schedule``, as a kernel that takes ``args`` in that order."""
    args, resolved = _checked(schedule, args), resolve_target(target)
    if all(isinstance(each, Var) or isinstance(each.op, PlaceholderOp) for each in args):
        wanted = ", ".join(repr(op.name) for op in schedule.outputs)
        raise ScheduleError(located(f"the kernel would have no result; add {wanted} to its arguments"))
    if resolved.kind == "cuda":
        from tedsl.driver.self_check import is_distrusted, with_scalar_loops

        schedule = with_scalar_loops(schedule) if is_distrusted(schedule, resolved) else schedule
    key = ["build", check_name(name), fingerprint(schedule.outputs, args), schedule.trace.to_json()]

    def make() -> Artifact:
        from tedsl.driver.verification import lower_verified

        return compile_function(lower_verified(schedule, args, resolved, name), resolved)

    return cached_kernel(key, resolved, make)


def _checked(schedule: Any, args: Any) -> list[Tensor | Var]:
    from tedsl.schedules.schedule import Schedule

    if not isinstance(schedule, Schedule):
        raise DTypeError(
            located(
                f"expected a schedule, not {type(schedule).__name__}; make one with te.auto_schedule(outputs)"
            )
        )
    if not isinstance(args, (list, tuple)):
        raise DTypeError(located(f"args must be a list of the inputs and outputs, not {type(args).__name__}"))
    for position, argument in enumerate(args):
        if not isinstance(argument, (Tensor, Var)):
            raise DTypeError(
                located(f"args[{position}] must be a tensor or a te.var, not {type(argument).__name__}")
            )
    return list(args)
