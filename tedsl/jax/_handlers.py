"""Kernels as targets of XLA's foreign function interface. A call runs no Python unless it fails."""

from __future__ import annotations

import ctypes
import itertools
import pathlib
import string
from typing import Any

import jax

from tedsl.codegen.llvm.abi import ENTRY
from tedsl.codegen.llvm.compile import object_code
from tedsl.driver.program import Program
from tedsl.driver.tracing import Graph
from tedsl.errors import TedslError
from tedsl.ir.signature import ERROR_WORDS
from tedsl.runtime.cpu.loader import LoadedCode
from tedsl.runtime.cpu.threads import runtime_address
from tedsl.target import parse_target

_MESSAGE_BYTES = 2048
_REPORT_WORDS = 1 + ERROR_WORDS
_Explain = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

_numbers = itertools.count()


def register(name: str, graph: Graph) -> str:
    """Compile a graph of constant shapes, and return the name under which XLA calls it."""
    target = parse_target("llvm")
    kernel: Any = Program(name, graph.inputs, graph.outputs, target).build()

    @_Explain
    def explain(report: int, message: int) -> None:
        try:
            kernel._raise_fault(ctypes.string_at(report, 8 * _REPORT_WORDS))
        except TedslError as error:
            text = f"{type(error).__name__}: {error}".encode()[: _MESSAGE_BYTES - 1].decode(errors="ignore")
            ctypes.memmove(message, text.encode(), len(text.encode()) + 1)

    source = string.Template(pathlib.Path(__file__).with_name("handler.ll").read_text("utf-8")).substitute(
        inputs=len(graph.inputs),
        outputs=len(graph.outputs),
        slots=len(graph.inputs) + len(graph.outputs),
        report_words=_REPORT_WORDS,
        message_bytes=_MESSAGE_BYTES,
        kernel=kernel._code.addresses[ENTRY],
        runtime=runtime_address(),
        explain=ctypes.cast(explain, ctypes.c_void_p).value,
    )
    code = LoadedCode(object_code(source, target), ["tedsl_handler"])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((kernel, explain, code)))  # XLA never forgets a target.
    symbol = f"tedsl_{next(_numbers)}"
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(code.addresses["tedsl_handler"]))
    jax.ffi.register_ffi_target(symbol, capsule, platform="cpu")
    return symbol
