"""What this machine's CPU is."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import os
import sys
from typing import NamedTuple

from tedsl.errors import TargetError
from tedsl.interrupts import uninterrupted
from tedsl.target.processors import CPUS, FEATURES, KIB, Cpu, with_prerequisites
from tedsl.target.value import Target


class Host(NamedTuple):
    triple: str
    name: str
    cpu: Cpu


# Linux's name for a feature, where it is not LLVM's with underscores added.
_LINUX_FLAGS = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "sahf": "lahflm", "prfchw": "3dnowprefetch"}

TILE_REQUEST = (158, 0x1023, 18)
"""The system call ``arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)``. Without it, Linux kills a process
that uses AMX. It holds for all threads, present and future, and for forked children."""


@functools.cache
def host() -> Host:
    triple, name, features = _ask_linux() or ask_llvm()
    if "amx-tile" in features and not _tiles_are_granted():
        features = [feature for feature in features if not feature.startswith("amx-")]
    cpus = CPUS[triple.partition("-")[0]]
    typical = cpus.get(name) or next(iter(cpus.values()))
    return Host(
        triple, name, typical._replace(features=" ".join(features) or typical.features, **_cache_sizes())
    )


def _tiles_are_granted() -> bool:
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_REQUEST)) == 0


@uninterrupted()
def ask_llvm() -> tuple[str, str, list[str]]:
    """Return the triple, the CPU's name and its features. On some systems LLVM reports no features."""
    import llvmlite.binding as llvm

    machine, _, system = llvm.get_process_triple().partition("-")
    machine = machine.replace("arm64", "aarch64")
    if machine not in CPUS:
        raise TargetError(f"tedsl generates code for {' and '.join(CPUS)}, but this CPU is {machine}")
    name, reported = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    name = next(iter(CPUS[machine])) if name == "generic" else name
    return f"{machine}-{system}", name, [feature for feature in FEATURES[machine] if reported.get(feature)]


def _ask_linux() -> tuple[str, str, list[str]] | None:
    """``ask_llvm`` for x86-64 Linux, without the import that would dominate a warm start."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return None
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = itertools.takewhile(str.strip, file)
            fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first)}
        flags = set(fields["flags"].replace("_", "").split())
        # Under Valgrind or an emulator, the process has less than the kernel lists. NumPy asks CPUID.
        cpuid = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    except (OSError, KeyError, ImportError, AttributeError):
        return None
    if any(flag.lower() in flags and not cpuid.get(flag) for flag in ("AVX", "AVX2", "AVX512F")):
        return None
    spelled = {name: name.replace(".", "").replace("-", "") for name in FEATURES["x86_64"]} | _LINUX_FLAGS
    features = {name for name, flag in spelled.items() if flag in flags}
    features = {name for name in features if with_prerequisites({name}, "x86_64") <= features}
    # The name only tunes the code, so the vendor's most capable CPU that this one matches will do.
    is_amd = fields.get("vendor_id") == "AuthenticAMD"
    offered = {
        name: with_prerequisites(set(cpu.features.split()), "x86_64")
        for name, cpu in CPUS["x86_64"].items()
        if name.startswith("x86-64") or name.startswith("znver") == is_amd
    }
    matching = [name for name in offered if offered[name] <= features]
    if not matching:
        return None
    return "x86_64-unknown-linux-gnu", max(matching, key=lambda name: len(offered[name])), sorted(features)


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for number in range(4):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{number}"
        try:
            kind, level, size = (_read(f"{folder}/{name}") for name in ("type", "level", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and int(size.removesuffix("K")) > 0:
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return sizes


def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read().strip()


def why_not_runnable(target: Target) -> str | None:
    """Say why this machine cannot run code built for the CPU target ``target``, if it cannot."""
    here = host()
    if _platform(target.triple) != _platform(here.triple):
        return f"it was built for {target.triple}, and this machine is {here.triple}"
    missing = target.features - with_prerequisites(set(here.cpu.features.split()), target.machine)
    if missing:
        lacks = "lacks, or the system withholds" if "amx-tile" in missing else "lacks"
        return f"it uses {', '.join(sorted(missing))}, which this CPU ({here.name}) {lacks}"
    return None


def _platform(triple: str) -> tuple[str, bool]:
    return triple.partition("-")[0], "linux" in triple
