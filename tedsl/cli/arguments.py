"""Read the ARGs of a command: arrays by type and shape, ``.npy`` files, and constants."""

from __future__ import annotations

import ast
import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl.cli.output import UsageError, one_line
from tedsl.ir.dtypes import BITS, FLOATS, integer_range
from tedsl.ir.signature import MAX_RANK

_DTYPES = {name: name for name in BITS} | {
    name.replace("float", "f").replace("uint", "u").replace("int", "i"): name for name in BITS
}
_NAME = r"[^\W\d]\w*"
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_FORMS = "an ARG is like f32:4096,1000 or i64:n, a .npy file, or name=value"
_LARGEST_EXTENT = 2**40
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """An array argument. An extent is a number, or the name of a size."""

    dtype: str
    shape: tuple[int | str, ...]
    bounds: tuple[float, float] | None = None
    """The range to draw values from, without its end."""
    values: np.ndarray | None = None


def parse_arguments(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the named values: each an ``ArraySpec``, a list of them, or a constant."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for word in words:
        match = re.fullmatch(rf"({_NAME})=(.*)", word, re.DOTALL)
        if not match or (word.endswith(".npy") and os.path.exists(word)):
            positional.append(_value(word, is_named=False))
        elif match[1] in named:
            raise UsageError(f"{match[1]}= is given twice")
        elif not match[2]:
            raise UsageError(f"{word!r} has no value after the =")
        else:
            named[match[1]] = _value(match[2], is_named=True)
    return positional, named


def _value(text: str, is_named: bool) -> Any:
    parts = [text] if os.path.exists(text) else re.split(r"\+(?=\w+:)|(?<=\.npy)\+", text)
    if all(part.endswith(".npy") or re.match(r"\w*:", part) for part in parts):
        arrays = [_load(part) if part.endswith(".npy") else _spec(part) for part in parts]
        return arrays if len(arrays) > 1 else arrays[0]
    if text in _WORDS:
        return _WORDS[text]
    try:
        with warnings.catch_warnings(action="ignore"):
            return _constant(ast.literal_eval(text), text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # A word, such as the "sum" of reduction=sum, or einsum's subscripts.
        if "->" in text or (is_named and re.fullmatch(r"[\w.,-]+", text) and not text[0].isdigit()):
            return text
    raise UsageError(f"cannot read the argument {text!r}: {_FORMS}")


def _constant(value: Any, text: str) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_constant(each, text) for each in value)
    if value is None or isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    raise UsageError(f"{text!r} is not a word, a 64-bit number or a list of them")


def _spec(text: str) -> ArraySpec:
    name, _, rest = text.partition(":")
    extents, has_bounds, bounds = rest.partition("@")
    if name not in _DTYPES:
        short = ", ".join(each for each in _DTYPES if each not in BITS)
        raise UsageError(f"{text!r} starts with the unknown type {name!r}; use one of {short} or bool")
    shape: list[int | str] = []
    for extent in map(str.strip, extents.removesuffix(",").split(",")) if extents else ():
        if re.fullmatch(r"[0-9]{1,13}", extent) and int(extent) <= _LARGEST_EXTENT:
            shape.append(int(extent))
        elif re.fullmatch(_NAME, extent):
            shape.append(extent)
        else:
            raise UsageError(
                f"{text!r} has the extent {extent!r}; use a whole number up to 2**40, or a name such as n"
            )
    if len(shape) > MAX_RANK:
        raise UsageError(f"{text!r} has {len(shape)} axes, and the limit is {MAX_RANK}")
    return ArraySpec(
        _DTYPES[name], tuple(shape), _bounds(text, bounds, _DTYPES[name]) if has_bounds else None
    )


def _bounds(text: str, bounds: str, dtype: str) -> tuple[float, float]:
    match = re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", bounds, re.ASCII)
    low, high = (float(match[1]), float(match[2])) if match else (0.0, 0.0)
    least, most = (-3e38, 3e38) if dtype in FLOATS else integer_range(dtype)
    whole = dtype in FLOATS or (low.is_integer() and high.is_integer())
    if not (least <= low < high <= most + 1 and whole):
        raise UsageError(f"the range in {text!r} must be LOW..HIGH, two {dtype} values with LOW below HIGH")
    return low, high


def _load(path: str) -> ArraySpec:
    try:
        if not os.path.isfile(path):
            raise UsageError(
                f"{path!r} is not a file" if os.path.exists(path) else f"there is no file {path!r}"
            )
        # Mapping checks the header against the file's length before any memory is asked for.
        with warnings.catch_warnings(action="ignore"):
            values = np.lib.format.open_memmap(path, mode="r")
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror or error}") from None
    except Exception as error:
        raise UsageError(
            f"{path!r} is damaged, or holds no plain array ({one_line(str(error))}); write it with numpy.save"
        ) from None
    if values.dtype.name not in BITS:
        raise UsageError(f"{path!r} holds {values.dtype}; convert it to one of {', '.join(BITS)}")
    native = np.array(values, values.dtype.newbyteorder("="), order="C", subok=False)
    return ArraySpec(native.dtype.name, native.shape, values=native)
