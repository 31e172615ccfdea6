"""Check a call against a kernel's signature, and word what is wrong. Shared by every back end."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.errors import BoundsError, DTypeError, RangeError, ShapeError
from tedsl.ir.signature import Parameter, Signature, Size, evaluate_size


class Binding(NamedTuple):
    """A checked call."""

    sizes: list[int]
    shapes: list[tuple[int, ...]]
    """One for each parameter, outputs that are yet to be allocated included."""
    slots: list[int]
    """The kernel's slots as int64 values, with 0 where an array's address belongs."""


def is_array_parameter(parameter: Parameter) -> bool:
    return parameter.role in ("input", "output")


def label(signature: Signature, position: int) -> str:
    parameter = signature.parameters[position]
    role = "output" if parameter.role == "output" else "argument"
    twins = sum(other.name == parameter.name for other in signature.parameters) > 1
    return f"{role} {parameter.name!r}" + (f" (number {position + 1})" if twins else "")


def spread(signature: Signature, args: Sequence[Any]) -> list[Any]:
    """Return one value for each parameter: ``None`` for an output that the kernel is to allocate."""
    parameters = signature.parameters
    if len(args) == len(parameters):
        values = list(args)
    else:
        inputs = [repr(parameter.name) for parameter in parameters if parameter.role != "output"]
        if len(args) != len(inputs):
            raise DTypeError(
                f"kernel {signature.name!r} takes {len(inputs)} arguments ({', '.join(inputs)}), or "
                f"{len(parameters)} with its outputs ({', '.join(repr(p.name) for p in parameters)}), "
                f"but got {len(args)}"
            )
        remaining = iter(args)
        values = [None if parameter.role == "output" else next(remaining) for parameter in parameters]
    for position, parameter in enumerate(parameters):
        if values[position] is None and parameter.role != "output":
            raise DTypeError(f"{label(signature, position)} is None; only an output may be left out")
    return values


def bind(signature: Signature, values: Sequence[Any]) -> Binding:
    """Check the values of ``spread``, in which each array is replaced by ``(dtype, shape)``."""
    parameters = signature.parameters
    found: dict[int, tuple[int, int]] = {}  # For each size variable: its value, and who gave it.
    slots = [0] * len(parameters)
    given: dict[int, tuple[int, ...]] = {}
    # Inputs go first, so that when an output disagrees with them, it is the one blamed.
    for position in sorted(range(len(parameters)), key=lambda k: parameters[k].role == "output"):
        parameter, value = parameters[position], values[position]
        if not is_array_parameter(parameter):
            slots[position] = _scalar_slot(signature, position, value)
            given[position] = (slots[position],) if parameter.role == "size" else ()
        elif value is not None:
            given[position] = _check_type(signature, position, *value)
        for size, extent in zip(parameter.shape, given.get(position, ()), strict=False):
            if not isinstance(size, int) and size[0] == "size":
                found.setdefault(size[1], (extent, position))
    for position, shape in given.items() if len(found) < len(signature.sizes) else ():
        for size, extent in zip(parameters[position].shape, shape, strict=False):
            if solved := _solved(size, extent, len(signature.sizes)):
                found.setdefault(solved[0], (solved[1], position))
    for number, name in enumerate(signature.sizes):
        if number not in found:
            raise ShapeError(f"no input of {signature.name!r} gives the size {name!r}; pass the outputs too")
    sizes = [found[number][0] for number in range(len(signature.sizes))]

    shapes = [tuple(evaluate_size(size, sizes) for size in parameter.shape) for parameter in parameters]
    for position, shape in given.items():
        if shape != shapes[position]:
            raise _shape_error(signature, position, shape, shapes[position], found)
    for requirement in signature.requirements:
        if not evaluate_size(requirement.condition, sizes):
            kind = BoundsError if requirement.error == "bounds" else ShapeError
            message, gap, location = requirement.message.partition("\n\n")
            raise kind(message + _origins(signature, [requirement.condition], found) + gap + location)
    for position, shape in enumerate(shapes):
        if is_array_parameter(parameters[position]) and not all(0 <= extent < 2**63 for extent in shape):
            origins = _origins(signature, parameters[position].shape, found)
            raise ShapeError(f"{label(signature, position)} would have the impossible shape {shape}{origins}")
    return Binding(sizes, shapes, slots + sizes)


def _solved(size: Size, extent: int, count: int) -> tuple[int, int] | None:
    """If ``size`` is like ``8 * m + 1``, return the variable and a value, which may not be exact."""

    def is_linear(size: Size) -> bool:
        if isinstance(size, int) or size[0] == "size":
            return True
        scales = size[0] == "*" and any(isinstance(each, int) for each in size[1:])
        return (scales or size[0] in ("+", "-")) and all(map(is_linear, size[1:]))

    variables = set(_variables([size]))
    if len(variables) != 1 or not is_linear(size):
        return None
    at_zero, at_one = (evaluate_size(size, [value] * count) for value in (0, 1))
    return (variables.pop(), max((extent - at_zero) // (at_one - at_zero), 0)) if at_one > at_zero else None


def format_size(size: Size, names: Sequence[str]) -> str:
    if isinstance(size, int):
        return str(size)
    if size[0] == "size":
        return names[size[1]]
    operands = [format_size(operand, names) for operand in size[1:]]
    if size[0] in ("min", "max", "not", "select"):
        return f"{size[0]}({', '.join(operands)})"
    return f"({f' {size[0]} '.join(operands)})"


def index_error(signature: Signature, error: Sequence[int]) -> BoundsError:
    """Return the exception for a filled error slot."""
    site = signature.sites[error[0] - 1]
    position = ", ".join(str(index) for index in error[3 : 3 + site.position_rank])
    holder = f"{site.holder!r}[{position}]" if position else repr(site.holder)
    message = (
        f"index {error[1]}, from {holder}, is out of range for axis {site.axis} of {site.tensor!r}, "
        f"whose extent is {error[2]}"
    )
    if site.requirement:
        message = f"{site.requirement}, but {holder} is not"
    kind = RangeError if site.requirement else BoundsError
    return kind(f"{message}\n\n  {site.location}" if site.location else message)


def read_only_error(signature: Signature, position: int) -> ShapeError:
    return ShapeError(
        f"{label(signature, position)} is read-only; pass a writeable array, or leave the outputs out "
        "to have them allocated"
    )


def overlap_error(signature: Signature, output: int, other: int) -> ShapeError:
    """Return the exception for an output that shares memory with another argument, or with itself."""
    whom = "itself" if output == other else label(signature, other)
    return ShapeError(f"{label(signature, output)} overlaps {whom} in memory; give it an array of its own")


def _check_type(signature: Signature, position: int, dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    parameter = signature.parameters[position]
    if dtype != parameter.dtype:
        raise DTypeError(
            f"{label(signature, position)} must be {parameter.dtype}, but is {dtype}; convert it, or build "
            f"the kernel for {dtype}"
        )
    if len(shape) != len(parameter.shape):
        extents = ", ".join(format_size(size, signature.sizes) for size in parameter.shape)
        raise ShapeError(
            f"{label(signature, position)} must have rank {len(parameter.shape)} and shape ({extents}), "
            f"but has shape {tuple(shape)}"
        )
    return tuple(shape)


def _scalar_slot(signature: Signature, position: int, value: Any) -> int:
    parameter = signature.parameters[position]
    floating = "float" in parameter.dtype
    try:
        if getattr(value, "ndim", 0) or isinstance(value, (str, bytes, np.complexfloating)):
            raise TypeError
        if floating:
            return int(struct.unpack("q", struct.pack("d", float(value)))[0])
        number = operator.index(bool(value) if isinstance(value, np.bool_) else value)
    except (TypeError, ValueError, OverflowError):
        wanted = f"a number that fits {parameter.dtype}" if floating else "an integer"
        raise DTypeError(
            f"{label(signature, position)} must be {wanted}, not {type(value).__name__}"
        ) from None
    limits = None if parameter.dtype == "bool" else np.iinfo(parameter.dtype)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    low = 0 if parameter.role == "size" else low
    if not low <= number <= high:
        raise ShapeError(f"{label(signature, position)} must be from {low} to {high}, but is {number}")
    return number - 2**64 if number >= 2**63 else number


def _shape_error(
    signature: Signature,
    position: int,
    shape: tuple[int, ...],
    wanted: tuple[int, ...],
    found: dict[int, tuple[int, int]],
) -> ShapeError:
    parameter = signature.parameters[position]
    wrong = [size for size, a, b in zip(parameter.shape, shape, wanted, strict=True) if a != b]
    problem = f"be {wanted[0]}, but is {shape[0]}" if parameter.role == "size" else None
    problem = problem or f"have shape {wanted}, but has shape {shape}"
    return ShapeError(f"{label(signature, position)} must {problem}{_origins(signature, wrong, found)}")


def _origins(signature: Signature, sizes: Sequence[Size], found: dict[int, tuple[int, int]]) -> str:
    """Say where the variables in ``sizes`` got their values."""
    origins = [
        f"{signature.sizes[number]} = {found[number][0]}, from {label(signature, found[number][1])}"
        for number in sorted(set(_variables(sizes)))
    ]
    return f" ({'; '.join(origins)})" if origins else ""


def _variables(sizes: Sequence[Size]) -> Iterator[int]:
    for size in sizes:
        if not isinstance(size, int):
            yield from size[1:] if size[0] == "size" else _variables(size[1:])
