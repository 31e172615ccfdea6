"""Load an x86-64 ELF object into this process.

LLVM could do this too, but importing it takes longer than all else on the way from a warm cache to
a first result, and it ends the process when a symbol is missing.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable

from tedsl.runtime.elf import ALLOCATED, Section, read_sections, read_symbols

_RELOCATIONS, _NO_BITS = 4, 8
_WRITE = 1
_ABSOLUTE, _PC32, _PLT32, _PC64 = 1, 2, 4, 24
_THROUGH_GOT = (9, 41, 42)
# Each symbol gets a stub, `jmp *2(%rip)`, followed by its address, which is also its GOT entry.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"


def load_elf(code: bytes, resolve: Callable[[str], int]) -> tuple[object, dict[str, int]]:
    """Return an object that keeps the code mapped, and the addresses of its public symbols."""
    sections = read_sections(code)
    symbols = read_symbols(code, sections)

    offsets: dict[int, int] = {}
    read_only_bytes = _place(sections, ALLOCATED, _STUB.size * len(symbols), offsets)
    total_bytes = _place(sections, ALLOCATED | _WRITE, read_only_bytes, offsets)
    memory = mmap.mmap(-1, total_bytes, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for number, offset in offsets.items():
        if sections[number].kind != _NO_BITS:
            memory[offset : offset + sections[number].size] = sections[number].contents(code)

    addresses, public = [], {}
    for number, (name, _, is_public, home, value, _) in enumerate(symbols):
        address = resolve(name) if name and not home else base + offsets.get(home, 0) + value
        _STUB.pack_into(memory, _STUB.size * number, _JUMP, address)
        addresses.append(address)
        if home and is_public:
            public[name] = address

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in offsets:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.contents(code)):
                place, stub = offsets[section.info] + offset, _STUB.size * symbol
                distance = addresses[symbol] - base + addend - place
                if kind == _ABSOLUTE:
                    struct.pack_into("<Q", memory, place, addresses[symbol] + addend)
                elif kind == _PC64:
                    struct.pack_into("<q", memory, place, distance)
                elif kind in _THROUGH_GOT:
                    struct.pack_into("<i", memory, place, stub + len(_JUMP) + addend - place)
                elif kind == _PLT32 and not symbols[symbol].section:
                    struct.pack_into("<i", memory, place, stub + addend - place)
                elif kind in (_PC32, _PLT32):
                    struct.pack_into("<i", memory, place, distance)
                else:
                    raise ValueError(f"unknown relocation type {kind}")

    _make_executable(base, read_only_bytes)
    return memory, public


def _place(sections: list[Section], flags: int, start: int, offsets: dict[int, int]) -> int:
    """Lay out the sections that have ``flags``, and return the end of their last page."""
    for number, section in enumerate(sections):
        if section.flags & (ALLOCATED | _WRITE) == flags:
            offsets[number] = start + -start % max(section.alignment, 64)
            start = offsets[number] + section.size
    return start + -start % mmap.PAGESIZE


_libc = ctypes.CDLL(None, use_errno=True)


def _make_executable(address: int, size: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "the system forbids executable memory")
