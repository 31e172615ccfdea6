"""Target strings, such as ``"llvm -mcpu=haswell"`` and ``"cuda -arch=sm_80"``."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from tedsl.errors import TargetError
from tedsl.target.host import host
from tedsl.target.processors import CPUS, FEATURES, GPUS, KIB, with_prerequisites
from tedsl.target.value import Target

_OPTIONS = {"llvm": ("mtriple", "mcpu", "mattr"), "cuda": ("arch", "launcher", "libs", "tf32", "emulate")}
_FLAGS = ("tf32", "emulate")
_LAUNCHERS = ("cuda-bindings", "pycuda")
_LIBRARIES = ("cublas",)
_TRIPLE = (
    r"(x86_64|aarch64|arm64)-((?:(?:unknown|pc|none)-)?linux(?:-gnu|-musl)?"
    r"|apple-(?:darwin|macosx?)(?:[1-9][0-9](?:\.[0-9]{1,2}){0,2})?)"
)


def parse_target(target: str | Target) -> Target:
    """Return the ``Target`` that a string describes. A ``Target`` is returned as it is."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        raise TargetError(f'a target is a string such as "llvm" or "cuda", not {type(target).__name__}')
    return _parse(target)


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> Target:
    kind, *words = text.split() or [""]
    if kind not in _OPTIONS:
        raise TargetError(f'unknown target {text!r}: start with "llvm" for a CPU, or "cuda" for a GPU')
    options: dict[str, str] = {}
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or name not in _OPTIONS[kind]:
            raise _unknown(f"{kind} option", word, (f"-{option}" for option in _OPTIONS[kind]))
        if name in options:
            raise TargetError(f"target {text!r} gives -{name} twice; keep one")
        if name in _FLAGS and equals:
            raise TargetError(f"in target {text!r}, -{name} takes no value")
        if name not in _FLAGS and not value:
            raise TargetError(f"in target {text!r}, -{name} needs a value: write -{name}=VALUE")
        options[name] = value
    given = [f"-{name}={options[name]}".removesuffix("=") for name in _OPTIONS[kind] if name in options]
    canonical = " ".join([kind, *given])
    return _cpu_target(canonical, options) if kind == "llvm" else _gpu_target(canonical, options)


def _cpu_target(text: str, options: dict[str, str]) -> Target:
    triple = _triple(options["mtriple"]) if "mtriple" in options else host().triple
    machine = triple.partition("-")[0]
    name = options.get("mcpu", "generic" if "mtriple" in options else "native")
    if name == "native":
        if not host().triple.startswith(machine):
            raise TargetError(f"-mcpu=native means this machine's CPU, which is not {machine}; name a CPU")
        _, name, cpu = host()
    else:
        name = next(iter(CPUS[machine])) if name == "generic" else name
        for other, cpus in CPUS.items():
            if other != machine and name in cpus:
                raise TargetError(f"{name} is an {other} CPU; use -mtriple={other}-linux-gnu with it")
        if name not in CPUS[machine]:
            raise _unknown(f"{machine} CPU", name, CPUS[machine])
        cpu = CPUS[machine][name]

    features = with_prerequisites(set(cpu.features.split()), machine)
    for change in options["mattr"].split(",") if "mattr" in options else ():
        features = _changed(features, change, machine)
    return Target(
        "llvm",
        text,
        triple=triple,
        cpu=name,
        features=frozenset(features),
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        vector_registers=32 if features & {"avx512f", "neon"} else 16,
        l1_bytes=cpu.l1_bytes,
        l2_bytes=cpu.l2_bytes,
        l3_bytes=cpu.l3_bytes,
    )


def _triple(text: str) -> str:
    match = re.fullmatch(_TRIPLE, text)
    if not match:
        raise TargetError(
            f"unsupported -mtriple={text!r}: tedsl generates code for x86_64 and aarch64 on Linux and "
            "macOS, such as aarch64-linux-gnu or arm64-apple-darwin"
        )
    # LLVM reads a triple by position, so the vendor cannot be left out.
    vendor = "unknown-" if match[2].startswith("linux") else ""
    return f"{match[1].replace('arm64', 'aarch64')}-{vendor}{match[2]}"


def _changed(features: set[str], change: str, machine: str) -> set[str]:
    """Apply one item of ``-mattr``: add a feature and what it needs, or drop it and what needs it."""
    sign, name = change[:1], change[1:]
    if sign not in ("+", "-"):
        raise TargetError(f"each item of -mattr starts with + or -, as in +avx2; got {change!r}")
    if name not in FEATURES[machine]:
        raise _unknown(f"{machine} feature", name, FEATURES[machine])
    if sign == "+":
        return with_prerequisites(features | {name}, machine)
    if name in ("sse2", "neon"):
        raise TargetError(f"{name} is part of every {machine} CPU and cannot be turned off")
    return {feature for feature in features if name not in with_prerequisites({feature}, machine)}


def _gpu_target(text: str, options: dict[str, str]) -> Target:
    architectures = {f"sm_{number}": number for number in GPUS}
    name = options.get("arch", "sm_90")
    if name not in architectures:
        raise _unknown("architecture", name, architectures)
    if options.get("launcher", _LAUNCHERS[0]) not in _LAUNCHERS:
        raise _unknown("launcher", options["launcher"], _LAUNCHERS)
    if "launcher" in options and "emulate" in options:
        raise TargetError("-emulate runs on the CPU and uses no launcher; drop -launcher or -emulate")
    libraries = options["libs"].split(",") if "libs" in options else []
    if unknown := [each for each in libraries if each not in _LIBRARIES]:
        raise _unknown("library", unknown[0], _LIBRARIES)
    return Target(
        "cuda",
        text,
        features=frozenset(libraries) | (options.keys() & {"tf32"}),
        arch=architectures[name],
        emulate="emulate" in options,
        launcher=options.get("launcher", ""),
        warp_size=32,
        max_threads_per_block=1024,
        max_block_dims=(1024, 1024, 64),
        max_grid_dims=(2**31 - 1, 65535, 65535),
        max_static_shared_bytes=48 * KIB,
        max_registers_per_thread=255,
        registers_per_sm=64 * KIB,
        **GPUS[architectures[name]]._asdict(),
    )


def _unknown(what: str, given: str, known: Iterable[str]) -> TargetError:
    return TargetError(f"unknown {what} {given!r}; choose from {', '.join(known)}")
