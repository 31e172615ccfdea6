"""What a caller must know of a compiled function: plain data, shared by every back end.

A kernel receives one 8-byte slot for each parameter, in order, and then one for each of
``Signature.sizes``. An array's slot holds the address of its first element (C order, aligned to
its element size); a scalar's holds a ``double`` or an ``int64``.

It reports a bad data-dependent index in an error slot of ``ERROR_WORDS`` int64 words, zeroed by
the caller: 1 + the number of the check site, the index, the extent it missed, and then the
index's position in the tensor that holds it. The first report claims word 0 atomically.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

MAX_RANK = 16
ERROR_WORDS = 3 + MAX_RANK

Size: TypeAlias = "int | tuple[Any, ...]"
"""A number, ``("size", k)`` for the k-th size variable, or ``(operator, *operands)``."""

SIZE_OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate_size(size: Size, sizes: Sequence[int]) -> int:
    """Return the value of ``size``, given the value of each size variable."""
    if isinstance(size, int):
        return size
    if size[0] == "size":
        return int(sizes[size[1]])
    return int(SIZE_OPERATORS[size[0]](*(evaluate_size(operand, sizes) for operand in size[1:])))


class Parameter(NamedTuple):
    """One argument. Every size variable is a "size" parameter, or some extent is linear in it alone."""

    name: str
    role: Literal["input", "output", "scalar", "size"]
    dtype: str
    shape: tuple[Size, ...] = ()
    """An array's extents. For the role "size", the one variable that the argument gives."""
    overwrites: int | None = None
    """For an output: the position of the input whose memory it must be given."""


class Requirement(NamedTuple):
    """A condition on the sizes, which the caller checks before the kernel reads anything."""

    condition: Size
    error: Literal["bounds", "shape"]
    message: str


class CheckSite(NamedTuple):
    """A place where the kernel checks an index that it read from data."""

    tensor: str
    axis: int
    holder: str
    """The tensor that the index came from; failing that, the stage that computed it."""
    position_rank: int
    location: str
    requirement: str = ""
    """If it checks the holder's value instead: what that must be."""


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    sites: tuple[CheckSite, ...] = ()
