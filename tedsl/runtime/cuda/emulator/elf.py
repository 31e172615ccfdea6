"""Reads where a 64-bit ELF library keeps its thread-local variables, which are a kernel's shared arrays."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

_SECTION = struct.Struct("=IIQQQQIIQQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_SYMBOL_TABLE, _ALLOCATED, _THREAD_LOCAL_SECTION, _THREAD_LOCAL_SYMBOL = 2, 0x2, 0x400, 6


class Variable(NamedTuple):
    offset: int
    bytes: int
    name: str


class Layout(NamedTuple):
    image_bytes: int
    """How far the loaded library reaches."""
    addresses: dict[str, int]
    """Each symbol's distance from the start of the loaded library."""
    thread_locals: list[Variable]
    """In order of offset."""


def read_layout(image: bytes) -> Layout:
    (first,), (count,) = struct.unpack_from("=Q", image, 0x28), struct.unpack_from("=H", image, 0x3C)
    sections = [_SECTION.unpack_from(image, first + k * _SECTION.size) for k in range(count)]
    end, addresses, variables = 0, {}, []
    for _, kind, flags, address, start, size, link, *_ in sections:
        if flags & _ALLOCATED and not flags & _THREAD_LOCAL_SECTION:
            end = max(end, address + size)
        if kind != _SYMBOL_TABLE:
            continue
        names = sections[link][4]
        for name_at, info, _, _, value, length in _SYMBOL.iter_unpack(image[start : start + size]):
            name = image[names + name_at : image.index(0, names + name_at)].decode(errors="replace")
            if info & 0xF != _THREAD_LOCAL_SYMBOL:
                addresses[name] = value
            elif length:
                variables.append(Variable(value, length, _source_name(name)))
    return Layout(end, addresses, sorted(variables))


def _source_name(symbol: str) -> str:
    """Return ``tile`` for ``_ZZ6kernelE4tile``, the mangled name of a function's static variable."""
    for match in reversed(list(re.finditer(r"E(\d+)", symbol))):
        end = match.end() + int(match[1])
        if symbol.startswith("_ZZ") and end <= len(symbol) and re.fullmatch(r"[_\d]*", symbol[end:]):
            return symbol[match.end() : end]
    return symbol
