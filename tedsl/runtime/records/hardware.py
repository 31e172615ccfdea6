"""Name the hardware that a record belongs to."""

from __future__ import annotations

import contextlib
import os

from tedsl.errors import TargetError
from tedsl.runtime.cache import make_key
from tedsl.target import Target
from tedsl.text import printable


def hardware_name(target: Target) -> str:
    """Return what a template can see of the machine. Where that is equal, choices mean the same."""
    if target.kind == "cuda":
        return f"cuda sm_{target.arch}"
    caches = "/".join(str(size // 1024) for size in (target.l1_bytes, target.l2_bytes, target.l3_bytes))
    return f"{target.machine} {target.cpu} {caches} KiB {make_key(*sorted(target.features))[:8]}"


def processor_name(target: Target) -> str:
    """Return the model of this machine's CPU, or for a CUDA target its GPU: empty if there is none."""
    return printable(_gpu_name() if target.kind == "cuda" else _cpu_name())


def _cpu_name() -> str:
    found: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        for line in file:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            found[name.strip()] = " ".join(value.split())
    # Virtual machines often give several generations one name, and Arm's give none.
    numbers = [
        found[name] for name in ("cpu family", "model", "CPU implementer", "CPU part") if name in found
    ]
    name = found.get("model name") or os.uname().machine
    return f"{name} ({'/'.join(numbers)})" if numbers else name


def _gpu_name() -> str:
    from tedsl.runtime.cuda import bindings

    try:
        driver = bindings.load_driver()
        device = bindings.call(driver.cuDeviceGet, bindings.current_device())
        name: bytes = bindings.call(driver.cuDeviceGetName, 256, device)
    except TargetError:
        return ""
    return name.partition(b"\0")[0].decode(errors="replace").strip()
