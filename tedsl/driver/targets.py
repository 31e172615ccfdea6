"""Complete a target from the machine that is present."""

from __future__ import annotations

from tedsl.errors import TargetError
from tedsl.target import Target, parse_target
from tedsl.target.processors import GPUS


def resolve_target(target: str | Target) -> Target:
    """Parse ``target``. One for CUDA that names no architecture gets that of the GPU, if there is one."""
    parsed = parse_target(target)
    if (
        parsed.kind != "cuda"
        or parsed.emulate
        or "-arch=" in parsed.text
        or parsed != parse_target(parsed.text)
    ):
        return parsed
    from tedsl.runtime.cuda.kernel import device_arch

    arch = device_arch()
    if arch is None:
        return parsed
    if arch not in GPUS:
        known = ", ".join(f"sm_{number}" for number in GPUS)
        raise TargetError(f"this GPU is sm_{arch}, and tedsl knows {known}; choose one with -arch=")
    return parse_target(f"{parsed} -arch=sm_{arch}")
