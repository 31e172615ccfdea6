"""Load an x86-64 ELF object into this process.

LLVM could do this too, but importing it takes longer than all else on the way from a warm cache to
a first result, and it ends the process when a symbol is missing.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import NamedTuple

_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITE, _ALLOCATE = 1, 2
_ABSOLUTE, _PC32, _PLT32, _PC64 = 1, 2, 4, 24
_THROUGH_GOT = (9, 41, 42)
# Each symbol gets a stub, `jmp *2(%rip)`, followed by its address, which is also its GOT entry.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def load_elf(code: bytes, resolve: Callable[[str], int]) -> tuple[object, dict[str, int]]:
    """Return an object that keeps the code mapped, and the addresses of its public symbols."""
    (table,) = struct.unpack_from("<Q", code, 0x28)
    (count,) = struct.unpack_from("<H", code, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", code, table + 64 * k)) for k in range(count)]

    def contents(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    (symbol_table,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    symbols = list(struct.iter_unpack("<IBBHQQ", contents(symbol_table)))
    names = contents(sections[symbol_table.link])

    offsets: dict[int, int] = {}
    read_only_bytes = _place(sections, _ALLOCATE, _STUB.size * len(symbols), offsets)
    total_bytes = _place(sections, _ALLOCATE | _WRITE, read_only_bytes, offsets)
    memory = mmap.mmap(-1, total_bytes, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for number, offset in offsets.items():
        if sections[number].kind != _NO_BITS:
            memory[offset : offset + sections[number].size] = contents(sections[number])

    addresses, public = [], {}
    for number, (start, info, _, home, value, _) in enumerate(symbols):
        name = names[start : names.index(0, start)].decode(errors="replace")
        address = resolve(name) if name and not home else base + offsets.get(home, 0) + value
        _STUB.pack_into(memory, _STUB.size * number, _JUMP, address)
        addresses.append(address)
        if home and info >> 4:
            public[name] = address

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in offsets:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                place, stub = offsets[section.info] + offset, _STUB.size * symbol
                distance = addresses[symbol] - base + addend - place
                if kind == _ABSOLUTE:
                    struct.pack_into("<Q", memory, place, addresses[symbol] + addend)
                elif kind == _PC64:
                    struct.pack_into("<q", memory, place, distance)
                elif kind in _THROUGH_GOT:
                    struct.pack_into("<i", memory, place, stub + len(_JUMP) + addend - place)
                elif kind == _PLT32 and not symbols[symbol][3]:
                    struct.pack_into("<i", memory, place, stub + addend - place)
                elif kind in (_PC32, _PLT32):
                    struct.pack_into("<i", memory, place, distance)
                else:
                    raise ValueError(f"unknown relocation type {kind}")

    _make_executable(base, read_only_bytes)
    return memory, public


def _place(sections: list[_Section], flags: int, start: int, offsets: dict[int, int]) -> int:
    """Lay out the sections that have ``flags``, and return the end of their last page."""
    for number, section in enumerate(sections):
        if section.flags & (_ALLOCATE | _WRITE) == flags:
            offsets[number] = start + -start % max(section.alignment, 64)
            start = offsets[number] + section.size
    return start + -start % mmap.PAGESIZE


_libc = ctypes.CDLL(None, use_errno=True)


def _make_executable(address: int, size: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "the system forbids executable memory")
