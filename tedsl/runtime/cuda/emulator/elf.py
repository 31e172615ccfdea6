"""The tables of a 64-bit ELF file in this machine's byte order."""

from __future__ import annotations

import struct
from typing import NamedTuple

ALLOCATED = 0x2
"""The flag of a section that is loaded into memory."""

_SECTION = struct.Struct("=IIQQQQIIQ8x")
_SYMBOL = struct.Struct("=IBxHQQ")
_SYMBOL_TABLE = 2


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    def contents(self, image: bytes) -> bytes:
        return image[self.offset : self.offset + self.size]


class Symbol(NamedTuple):
    name: str
    kind: int
    value: int
    size: int


def read_sections(image: bytes) -> list[Section]:
    (first,), (count,) = struct.unpack_from("=Q", image, 0x28), struct.unpack_from("=H", image, 0x3C)
    return [Section(*_SECTION.unpack_from(image, first + k * _SECTION.size)) for k in range(count)]


def read_symbols(image: bytes, sections: list[Section]) -> list[Symbol]:
    symbols = []
    for table in (section for section in sections if section.kind == _SYMBOL_TABLE):
        names = sections[table.link].contents(image)
        for start, info, _, value, size in _SYMBOL.iter_unpack(table.contents(image)):
            name = names[start : names.index(0, start)].decode(errors="replace")
            symbols.append(Symbol(name, info & 0xF, value, size))
    return symbols
