"""The runtime's own machine code: compiled on first use, cached on disk, and never unloaded."""

from __future__ import annotations

import ctypes
import os

import llvmlite

from tedsl.codegen.llvm.compile import LLVM_LOCK, object_code
from tedsl.ir.signature import ERROR_WORDS, MAX_RANK
from tedsl.runtime import cache
from tedsl.runtime.allocate import LARGE_BYTES
from tedsl.runtime.cpu.loader import LoadedCode
from tedsl.target import Target, parse_target

MAX_THREADS = 512
MAX_SLOTS = 128
"""A kernel with more parameters and sizes than this is always called through Python."""

_SYMBOLS = ("runtime", "threads", "openmp", "thread_limit", "after_fork", "entry", "numpy")
_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}
_loaded: dict[str, dict[str, int]] = {}


def address_of(name: str) -> int:
    """Return the address of the runtime's symbol ``tedsl_<name>``."""
    # Threads that race here each load a copy, and then all use the first.
    addresses = _loaded.get("runtime") or _loaded.setdefault("runtime", _load())
    return addresses[f"tedsl_{name}"]


def is_loaded() -> bool:
    return bool(_loaded)


def pool_source(target: Target) -> str:
    """Return the module that defines ``tedsl_runtime``, the ``struct runtime`` of the kernel ABI."""
    huge_pages = str("linux" in target.triple).lower()
    pool = _source("pool.ll", max_threads=MAX_THREADS, pause=_PAUSE[target.machine])
    return pool + _source("workspace.ll", has_huge_pages=huge_pages)


def _source(*names: str, **values: object) -> str:
    text = ""
    for name in names:
        with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
            text += file.read()
    for placeholder, value in values.items():
        text = text.replace(f"${placeholder}", str(value))
    return text


def _load() -> dict[str, int]:
    target = parse_target("llvm -mcpu=generic")
    entry = _source(
        "entry.ll",
        "guards.ll",
        type_offset=object.__basicsize__ - 8,
        max_slots=MAX_SLOTS,
        max_rank=MAX_RANK,
        large_bytes=LARGE_BYTES,
        report_words=1 + ERROR_WORDS,
    )
    source = pool_source(target) + entry
    key = cache.make_key(source, target.triple, llvmlite.__version__)
    code = cache.read(key)
    if code is None:
        with LLVM_LOCK:  # Another thread may have compiled it while this one waited.
            code = cache.read(key) or object_code(source, target, inline=True)
            cache.write(key, code)
    loaded = LoadedCode(code, [f"tedsl_{name}" for name in _SYMBOLS])
    # The pool's threads run this code until the process is gone, which is after Python is.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    return loaded.addresses
