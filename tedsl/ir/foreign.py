"""Functions that tedsl does not generate: those of ``te.extern``, and of users' intrinsics."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
from dataclasses import dataclass
from typing import Any

from tedsl.errors import DTypeError, ScheduleError, TargetError, located
from tedsl.target import Target
from tedsl.target.processors import FEATURES

_POINTER_PREFIX = "tedsl_pointer_"
_POINTER_SYMBOL = re.compile(rf"@({_POINTER_PREFIX}\w+)")
_pointers: dict[str, Any] = {}
"""The ctypes function behind each such symbol. A kernel may call it at any time, so it is kept for ever."""
_symbols: dict[int, str] = {}


@dataclass(frozen=True)
class Foreign:
    """A function for targets of one ``kind``, which generated code calls as ``symbol``.

    ``source`` defines it, in LLVM IR or in CUDA C. Without one, it is linked in when the kernel is loaded.
    """

    name: str
    symbol: str
    kind: str = "llvm"
    source: str | None = None
    features: tuple[str, ...] = ()

    def runs_on(self, target: Target) -> bool:
        return target.kind == self.kind and target.features.issuperset(self.features)

    @property
    def requirement(self) -> str:
        return "a GPU" if self.kind == "cuda" else "a CPU" + "".join(f", with +{x}" for x in self.features)


def named_function(name: Any, kind: str, source: Any, features: Any) -> Foreign:
    """Check what a user has said of a function."""
    if not isinstance(name, str) or not re.fullmatch(r"(?!tedsl_|llvm)[A-Za-z_]\w*", name, re.ASCII):
        raise ScheduleError(
            located(f"function must be a C name that does not start with tedsl_, not {name!r}")
        )
    known = {each for names in FEATURES.values() for each in names}
    if not isinstance(features, list | tuple) or not all(isinstance(x, str) and x in known for x in features):
        raise ScheduleError(located(f'features= takes a list of names such as "avx2", not {features!r}'))
    if source is not None and not isinstance(source, str):
        language = "CUDA C" if kind == "cuda" else "LLVM IR"
        raise DTypeError(located(f"source= takes {language} as a string, not {type(source).__name__}"))
    if kind == "cuda":
        if source is None or not re.search(rf"\b{name}\b", source):
            raise ScheduleError(located(f"on a GPU, source= must be CUDA C that defines {name}"))
        if re.search(r"\bextern\s+__shared__|__shared__\s+extern\b", source):
            raise ScheduleError(
                located(f"{name} gets no dynamic shared memory; give its array a constant size")
            )
        if features:
            raise ScheduleError(located("features= is for CPUs; in CUDA C, test __CUDA_ARCH__"))
        return Foreign(name, f"tedsl_{_digest(source)}::{name}", kind, source)
    if source is None and re.fullmatch(r"body\d*|task\d+_\w*", name):
        raise ScheduleError(located(f"a kernel has a function of its own named {name}; rename yours"))
    # A source's function gets a name of its own, which neither the kernel nor another source can have.
    symbol = name if source is None else f"{name}.{_digest(source)}"
    return Foreign(name, symbol, kind, source, tuple(sorted(features)))


def pointed_function(function: Any) -> Foreign:
    """Give a ctypes function a symbol that can stand for no other function, in any process."""
    address = _address(function)
    if not address:
        raise DTypeError(located("the function is a null pointer"))
    if address not in _symbols:
        # Where a library exports it, the symbol is the same in every process, and caches can serve it.
        symbol = _symbols[address] = _POINTER_PREFIX + _digest(_exported_as(address) or os.urandom(16).hex())
        _pointers[symbol] = function
    return Foreign(getattr(function, "__name__", "callback"), _symbols[address])


def pointer_symbols(llvm_ir: str) -> list[str]:
    return sorted(set(_POINTER_SYMBOL.findall(llvm_ir)))


def linked_symbols(llvm_ir: str) -> list[str]:
    """Return the functions that a module leaves to the linker."""
    return re.findall(r"^declare [^@\n]*@(\w+)\(", llvm_ir, re.MULTILINE)


def address_of(symbol: str) -> int:
    """Return where a function is in this process."""
    if symbol in _pointers:
        return _address(_pointers[symbol])
    if symbol.startswith(_POINTER_PREFIX):
        raise TargetError(
            "this kernel calls a ctypes function of another process; build it here, or give "
            "te.call_extern the function's name and load its library with ctypes.RTLD_GLOBAL"
        )
    try:
        return _address(ctypes.CDLL(None)[symbol])
    except AttributeError:
        message = f"this process has no function {symbol}; load its library with ctypes.RTLD_GLOBAL"
        raise TargetError(message) from None


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _exported_as(address: int) -> str | None:
    info = _SymbolInfo()
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    if not found or info.address != address or not os.path.isabs(info.library or b""):
        return None
    return ascii((info.library, info.name))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
