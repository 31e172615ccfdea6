"""The table of operators, and what their rules share.

A rule takes a ``Result`` and then the arguments of the operator's schema. It may return any dtype, which is
then converted, and for a constant tensor a number. It raises for arguments that it does not cover.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tedsl import ops
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, HALVES, INDEX, INTEGERS
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Shape, Tensor
from tedsl.torch.backend.steps import Unsupported


class Masking(enum.Enum):
    """What an operator can do with ``x[mask]``, which is lowered as all the rows of ``x``, and the mask."""

    NOTHING = enum.auto()
    ELEMENTWISE = enum.auto()
    ALONG = enum.auto()
    """It keeps the rows apart, unless its ``dim`` is theirs."""
    SELECTS = enum.auto()
    """It makes such a tensor, and sets ``Result.mask``."""
    REDUCES = enum.auto()
    """It reads ``Result.mask``."""


@dataclass
class Result:
    """What PyTorch would return: its first result, or for a view the one at ``position``."""

    shape: Shape
    dtype: str
    position: int
    checks: list[Tensor]
    mask: Any = None
    mask_matches: bool = False
    """Whether that mask is itself among the operands."""
    masked: list[bool] = field(default_factory=list)
    """For each tensor among the operands, whether the mask applies to it."""


class Rule(NamedTuple):
    lower: Callable[..., Any]
    masking: Masking
    put: Callable[..., Tensor] | None
    """For a view, ``put(base, new, *arguments)`` is the base after ``new`` is written to the view."""


TABLE: dict[str, Rule] = {}


def lowers(
    names: str, masking: Masking = Masking.NOTHING, put: Callable[..., Tensor] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for some overloads. ``add.Tensor,Scalar`` names two, and ``exp`` the default one."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            packet, _, overloads = name.partition(".")
            for overload in (overloads or "default").split(","):
                TABLE[f"{packet}.{overload}"] = Rule(function, masking, put)
        return function

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def working(dtype: str) -> str:
    """Return the type in which PyTorch computes a result of ``dtype``."""
    return "float32" if dtype in HALVES else "int32" if dtype == BOOL else str(dtype)


def converted(x: Any, dtype: str) -> Any:
    """Convert a tensor or a number as PyTorch does: a float wraps on its way to a narrow integer."""
    if not isinstance(x, Tensor | Expr):
        x = fold.const(x, "float64" if isinstance(x, float) else INDEX)
    if x.dtype in FLOATS and dtype in INTEGERS and dtype != INDEX:
        x = converted(x, INDEX)
    if x.dtype == dtype:
        return x
    return x.astype(dtype) if isinstance(x, Tensor) else fold.convert(x, dtype)


def widened(x: Tensor) -> Tensor:
    return converted(x, working(x.dtype))


def axes(x: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """No ``dim`` means every axis. To PyTorch, a tensor with none has the axis 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(each % x.ndim for each in dims) if x.ndim else ()


def rows(mask: Tensor, like: Tensor) -> Tensor:
    """Return a mask of the first axis, shaped to broadcast against ``like``."""
    return ops.reshape(mask, (*mask.shape, *[1] * (like.ndim - 1)))
