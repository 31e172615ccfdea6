"""Say what this machine can compile and run, and how to get the rest.

Each target is tried with a small kernel. The exit code is 1 if the CPU or what --require names
fails, or if the tuning records are damaged.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import tedsl as te
from tedsl.cli.output import FAILED, OK, complain, one_line, print_json
from tedsl.errors import TargetError, install_line
from tedsl.target import parse_target


def _build(target: str) -> Any:
    return te.jit(lambda x: te.ops.sum(x * x), target).program(te.placeholder((1000,), name="x")).build()


def _run(target: str) -> None:
    if (result := float(_build(target)(np.full(1000, 2, np.float32)))) != 4000:
        raise TargetError(f"a test kernel gave {result} in place of 4000")


def _cpu() -> str:
    _run("llvm")
    target = parse_target("llvm")
    return f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, {te.get_num_threads()} threads"


def _emulator() -> str:
    _run("cuda -emulate")
    return 'target "cuda -emulate" runs CUDA kernels on the CPU'


def _nvrtc() -> str:
    from tedsl.codegen.cuda.nvrtc import nvrtc_version

    kernel = _build("cuda")
    kernel.get_source("ptx")
    return f"NVRTC {nvrtc_version()} compiles for sm_{kernel.target.arch}"


def _gpu() -> str:
    from tedsl.runtime.cuda.bindings import load_driver
    from tedsl.runtime.cuda.kernel import device_arch

    load_driver()
    _run("cuda")
    return f"sm_{device_arch()}"


def _cache() -> str:
    from tedsl.runtime.cache import cache_directory, make_directory

    make_directory()
    with tempfile.TemporaryFile(dir=cache_directory()):
        return cache_directory()


def _records() -> str:
    from tedsl.runtime.records import records_path
    from tedsl.runtime.records.store import Store

    with Store(records_path()) as store:
        store.check()
    return records_path()


def _installed(module: str) -> Callable[[], str]:
    def probe() -> str:
        if importlib.util.find_spec(module) is None:
            raise TargetError(f"{module} is not installed")
        return f"{module} {importlib.metadata.version(module)}"

    return probe


_PROBES: dict[str, tuple[Callable[[], str], str]] = {
    "cpu": (_cpu, "reinstall tedsl and llvmlite"),
    "emulator": (_emulator, "install g++"),
    "nvrtc": (_nvrtc, install_line("cuda")),
    "gpu": (_gpu, f"it needs an NVIDIA GPU and driver, and {install_line('cuda')}"),
    "cache": (_cache, "set TEDSL_CACHE_DIR to a folder that only you can write to"),
    "records": (_records, "move the file away, or set TEDSL_RECORDS to another"),
    "tune": (_installed("optuna"), install_line("tune")),
    "dask": (_installed("distributed"), install_line("tune")),
    "torch": (_installed("torch"), install_line("torch")),
    "onnx": (_installed("onnx"), install_line("onnx")),
    "pycuda": (_installed("pycuda"), "optional; install pycuda from conda-forge"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require", action="append", default=[], choices=_PROBES, help="fail unless this works too"
    )


def run(options: argparse.Namespace) -> int:
    results: dict[str, dict[str, Any]] = {}
    for name, (probe, remedy) in _PROBES.items():
        try:
            results[name] = {"ok": True, "detail": probe(), "remedy": None}
        except Exception as error:
            results[name] = {"ok": False, "detail": one_line(str(error)), "remedy": remedy}
    versions = {"tedsl": te.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("numpy", "llvmlite")}
    passed = all(results[name]["ok"] for name in ("cpu", "records", *options.require))
    if options.json:
        print_json({"ok": passed, "versions": versions, "capabilities": results})
    else:
        from tedsl.report.terminal import print_checklist

        print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
        print_checklist((name, each["ok"] or None, _with_remedy(each)) for name, each in results.items())
    for name in dict.fromkeys(("cpu", "records", *options.require)):
        if not results[name]["ok"]:
            complain(f"error: {results[name]['detail']}")
    return OK if passed else FAILED


def _with_remedy(result: dict[str, Any]) -> str:
    remedy = result["remedy"] and f"to get it: {result['remedy']}"
    return "\n".join(filter(None, (result["detail"], remedy)))
