"""What this machine's CPU is."""

from __future__ import annotations

import functools
import glob
from typing import NamedTuple

from tedsl.errors import TargetError
from tedsl.target.processors import CPUS, FEATURES, KIB, Cpu, with_prerequisites
from tedsl.target.value import Target


class Host(NamedTuple):
    triple: str
    name: str
    cpu: Cpu


@functools.cache
def host() -> Host:
    import llvmlite.binding as llvm

    machine, _, system = llvm.get_process_triple().partition("-")
    machine = machine.replace("arm64", "aarch64")
    if machine not in CPUS:
        raise TargetError(f"tedsl generates code for {' and '.join(CPUS)}, but this CPU is {machine}")
    name = llvm.get_host_cpu_name()
    baseline = next(iter(CPUS[machine]))
    typical = CPUS[machine].get(name, CPUS[machine][baseline])
    # LLVM reports no features on some systems; the CPU's name is then all that there is to go by.
    reported = llvm.get_host_cpu_features()
    features = [feature for feature in FEATURES[machine] if reported.get(feature)]
    cpu = typical._replace(features=" ".join(features) or typical.features, **_cache_sizes())
    return Host(f"{machine}-{system}", baseline if name == "generic" else name, cpu)


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for folder in glob.glob("/sys/devices/system/cpu/cpu0/cache/index*"):
        try:
            kind, level, size = (_read(f"{folder}/{name}") for name in ("type", "level", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and int(size.removesuffix("K")) > 0:
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return sizes


def _read(path: str) -> str:
    with open(path, encoding="ascii") as file:
        return file.read().strip()


def why_not_runnable(target: Target) -> str | None:
    """Say why this machine cannot run code built for the CPU target ``target``, if it cannot."""
    here = host()
    if _platform(target.triple) != _platform(here.triple):
        return f"it was built for {target.triple}, and this machine is {here.triple}"
    missing = target.features - with_prerequisites(set(here.cpu.features.split()), target.machine)
    if missing:
        return f"it uses {', '.join(sorted(missing))}, which this CPU ({here.name}) lacks"
    return None


def _platform(triple: str) -> tuple[str, bool]:
    return triple.partition("-")[0], "linux" in triple
