"""What a check reports, before it is put into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from tedsl.codegen.verify.survey import Spot
from tedsl.ir.stmt import Buffer, For, Origin

Kind: TypeAlias = Literal[
    "unbound",
    "gpu-loop",
    "race",
    "bound-twice",
    "extent-mismatch",
    "divergent-barrier",
    "scope",
    "thread-limit",
    "grid-limit",
    "memory-limit",
    "out-of-bounds",
]


class Defect(NamedTuple):
    kind: Kind
    origin: Origin | None
    """The stage to blame."""
    message: str
    marks: Sequence[tuple[Spot, str]] = ()
    """The statements concerned, each with a note."""
    loops: Sequence[For] = ()
    """The loops that a fix would change."""
    size: int = 0
    """How many iterations each of ``loops`` may have."""

    @property
    def key(self) -> tuple[Kind, object]:
        """What makes a finding the same as another: one is enough for each kind and stage."""
        return self.kind, self.origin[:2] if self.origin else self.message


def named(origin: Origin | None) -> str:
    return repr(origin.name) if origin else "the program"


def element_text(buffer: Buffer, element: Sequence[int]) -> str:
    return f"element {list(element)} of {buffer.name!r}" if element else repr(buffer.name)
