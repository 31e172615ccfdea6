"""Turn object code into addresses that can be called, with LLVM's ORC linker."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from tedsl.codegen.llvm.compile import LLVM_LOCK
from tedsl.errors import TargetError
from tedsl.interrupts import uninterrupted

# On a baseline CPU, LLVM calls these libraries to round and to convert half types.
_LIBRARIES = ("libm.so.6", "libgcc_s.so.1") if sys.platform == "linux" else ()
_unused: collections.deque[llvm.ffi.ObjectRef] = collections.deque()
"""What the next load frees. The garbage collector must not call LLVM, where a fork or Ctrl-C may land."""


class LoadedCode:
    """An object that this machine can run, in memory for as long as this lives."""

    @uninterrupted()
    def __init__(self, code: bytes, names: Sequence[str], imports: Mapping[str, int] = {}) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with LLVM_LOCK:
            while _unused:
                _unused.popleft().close()
            _initialise()
            # One linker for all would keep 10 KB of each library that it has ever held.
            # JITLink keeps an object's sections together. The default may put them too far apart, and abort.
            linker = llvm.create_lljit_compiler(use_jit_link=True)
            try:
                library = builder.link(linker, "kernel")
            except RuntimeError as error:
                linker.close()
                raise TargetError(f"cannot load the kernel's machine code: {error}") from None
        weakref.finalize(self, _unused.extend, (library, linker)).atexit = False
        self.addresses: dict[str, int] = {name: library[name] for name in names}


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _LIBRARIES:
        llvm.load_library_permanently(name)
