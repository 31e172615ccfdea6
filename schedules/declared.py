"""Intrinsics that users declare: a formula, and a function of their own that computes it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.errors import DTypeError, ScheduleError, located
from tedsl.ir.expr import ONE, ZERO, Const, Has
from tedsl.ir.foreign import Foreign, named_function
from tedsl.lang.fingerprint import fingerprint
from tedsl.lang.tensor import ComputeOp, PlaceholderOp, Tensor
from tedsl.schedules.intrinsics import INTRINSICS, Intrinsic
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class DeclaredIntrinsic(Intrinsic):
    """A call of ``function`` computes ``result`` from ``inputs``, or adds to it if it is a reduction."""

    result: Tensor
    inputs: tuple[Tensor, ...]
    function: Foreign

    def runs_on(self, target: Target) -> bool:
        return self.function.runs_on(target)

    @property
    def requirement(self) -> str:
        return self.function.requirement


def decl_tensor_intrin(
    result: Tensor,
    inputs: Sequence[Tensor],
    function: str,
    *,
    source: str | None = None,
    features: Sequence[str] = (),
    target: str = "llvm",
) -> str:
    """Declare that ``function`` computes ``result``, and return the name by which ``tensorize`` knows it.

    ``result`` is a ``compute`` of constant shape that reads only the placeholders ``inputs``. For each of
    those, and then for the result, the function takes a pointer and the strides, in elements, of all
    dimensions but the last, which is contiguous. ``source`` defines it in LLVM IR; without one, it is a C
    function that is linked in. ``features`` are those that the target must have, as in ``-mattr``.
    With ``target="cuda"``, ``source`` defines a device function in CUDA C, which one thread calls.
    """
    _check_formula(result, inputs)
    if target not in ("llvm", "cuda"):
        raise ScheduleError(located(f'target= is the kind of machine, "llvm" or "cuda", not {target!r}'))
    callee = named_function(function, target, source, features)
    # The digest keeps a trace, and so a cached kernel, from standing for another definition.
    contents = ascii([fingerprint([result], inputs, names=False), source, sorted(features)])
    contents += target if target != "llvm" else ""
    name = f"{function}.{hashlib.sha256(contents.encode()).hexdigest()[:12]}"
    INTRINSICS[name] = DeclaredIntrinsic(name, result, tuple(inputs), callee)
    return name


def _check_formula(result: Any, inputs: Any) -> None:
    if not isinstance(result, Tensor) or not isinstance(op := result.op, ComputeOp) or op.num_outputs > 1:
        raise DTypeError(located("an intrinsic's formula must be the one tensor of a te.compute"))
    if not isinstance(inputs, list | tuple) or not all(
        isinstance(each, Tensor) and isinstance(each.op, PlaceholderOp) for each in inputs
    ):
        raise DTypeError(located(f"inputs must be the list of the placeholders that {result.name!r} reads"))
    axes = (*op.axis, *op.reduce_axis)
    if len(inputs) != len(op.input_tensors) or set(inputs) != set(op.input_tensors):
        names = ", ".join(repr(each.name) for each in op.input_tensors)
        problem = f"it reads {names}; list just those, each a placeholder, once"
    elif not all(axis.dom.min is ZERO and isinstance(axis.extent, Const) for axis in axes):
        problem = "its axes must start at 0 and have constant extents"
    elif all(axis.extent is ONE for axis in axes):
        problem = "it has no loop to replace; give it an axis of 2 or more"
    elif any(index.has & (Has.READ | Has.CHECKED) for read in op.reads for index in read.indices):
        problem = "one of its indices is read from memory, or may be out of bounds; use sums of its axes"
    elif not op.body[0].free <= set(axes):
        problem = "it uses a te.var; pass that in a tensor with no axes"
    else:
        return
    raise ScheduleError(located(f"{result.name!r} cannot be an intrinsic's formula: {problem}"))
