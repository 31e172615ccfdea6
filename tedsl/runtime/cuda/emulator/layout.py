"""Read where a 64-bit ELF library keeps its thread-local variables, which are a kernel's shared arrays."""

from __future__ import annotations

import re
from typing import NamedTuple

from tedsl.runtime.cuda.emulator.elf import ALLOCATED, read_sections, read_symbols

_THREAD_LOCAL_SECTION, _THREAD_LOCAL_SYMBOL = 0x400, 6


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
    sections = read_sections(image)
    loaded = [each for each in sections if each.flags & ALLOCATED and not each.flags & _THREAD_LOCAL_SECTION]
    end = max((each.address + each.size for each in loaded), default=0)
    addresses, variables = {}, []
    for symbol in read_symbols(image, sections):
        if symbol.kind != _THREAD_LOCAL_SYMBOL:
            addresses[symbol.name] = symbol.value
        elif symbol.size:
            variables.append(Variable(symbol.value, symbol.size, _source_name(symbol.name)))
    return Layout(end, addresses, sorted(variables))


def _source_name(symbol: str) -> str:
    """Return ``tile`` for ``_ZZ6kernelE4tile``, the mangled name of a function's static variable."""
    for match in reversed(list(re.finditer(r"E(\d+)", symbol))):
        end = match.end() + int(match[1])
        if symbol.startswith("_ZZ") and end <= len(symbol) and re.fullmatch(r"[_\d]*", symbol[end:]):
            return symbol[match.end() : end]
    return symbol
