"""What the back end knows of a Dynamo graph: a step for each call, and a value for each tensor."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree


class Unsupported(Exception):
    """Says why something stays with PyTorch."""


class Kind(enum.Enum):
    COMPUTE = "can be lowered"
    VIEW = "can be lowered, and only makes views, so it is repeated wherever it is needed"
    PURE = "stays with PyTorch, and writes to no tensor"
    BARRIER = "stays with PyTorch, and nothing may move across it"


@dataclass(eq=False)
class Value:
    """A tensor. A write to it, or to a view of it, does not make another value."""

    example: torch.Tensor
    step: Step | None = None
    view: Operation | None = None
    """The operation that made it, if it is a view of that one's first argument."""
    parent: Value | None = None
    """For the result of a view step, the operand that it is a view of."""
    detached: bool = False
    """Whether it is a view through which no gradient flows to the memory's owner."""

    @property
    def owner(self) -> Value:
        value = self
        while value.parent:
            value = value.parent
        return value


@dataclass(eq=False)
class Operation:
    """One call of an ATen operator, as autograd sees it: after autocast and the composite operators."""

    name: str
    """As in ``add.Tensor``. One that works in place has the name of its pure counterpart."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    differentiable: bool
    in_place: bool = False

    @property
    def operands(self) -> list[Value]:
        return values_in((self.args, self.kwargs))


@dataclass(eq=False)
class Step:
    node: torch.fx.Node
    number: int
    operands: list[Value]
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    """The type for each kind of device on which autocast is on."""
    kind: Kind = Kind.BARRIER
    reason: str = ""
    result: Any = None
    """What the call returns, with a value for each tensor."""
    operations: list[Operation] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    allocates: bool = False
    """Whether its results are known to share memory with no other tensor."""
    copied: Value | None = None
    """For a copy that the program does not make, and that only a kernel needs, the original."""

    @property
    def name(self) -> str:
        target = self.node.target
        return target if isinstance(target, str) else getattr(target, "__name__", str(target))

    @property
    def made(self) -> list[Value]:
        return [each for each in values_in(self.result) if each.step is self]

    @property
    def tensors(self) -> Iterator[torch.Tensor]:
        inner = (each for operation in self.operations for each in operation.results)
        return (each.example for each in (*self.operands, *inner, *self.made))


@dataclass(eq=False)
class TracedGraph:
    module: torch.fx.GraphModule
    steps: list[Step]
    """In program order. Arithmetic on sizes has none, nor has a call that returns its argument untouched."""
    results: dict[torch.fx.Node, Any]
    masks: dict[Any, Value]
    """The boolean mask whose count each of these data-dependent sizes is."""


def values_in(tree: Any) -> list[Value]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Value)]


def autocast_state() -> dict[str, torch.dtype]:
    return {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
