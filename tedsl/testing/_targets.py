"""Which targets a check runs on."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterable

from tedsl.target import Target, parse_target
from tedsl.target.host import why_not_runnable
from tedsl.testing._comparison import NothingCheckedError

STANDARD_TARGETS = ("llvm", "cuda -emulate", "cuda")
Targets = str | Target | Iterable[str | Target] | None


def available_targets() -> list[str]:
    """Return those of "llvm", "cuda -emulate" and "cuda" whose kernels this machine can run."""
    return [name for name in STANDARD_TARGETS if why_unavailable(name) is None]


def why_unavailable(target: str | Target) -> str | None:
    parsed = parse_target(target)
    if parsed.kind == "llvm":
        return why_not_runnable(parsed)
    if parsed.emulate:
        return None if shutil.which("g++") else "the emulator needs g++, which is not on the PATH"
    return None if _has_gpu() else "this machine has no usable GPU"


@functools.cache
def _has_gpu() -> bool:
    from tedsl.runtime.cuda.kernel import device_arch

    return device_arch() is not None


def choose_targets(only: Targets, excluded: Targets) -> list[Target]:
    """Return the targets to run on, of which there must be one."""
    wanted = _parsed(STANDARD_TARGETS if only is None else only)
    unwanted = {target.text for target in _parsed(excluded or ())}
    reasons = {
        target: "it is excluded" if target.text in unwanted else why_unavailable(target) for target in wanted
    }
    chosen = [target for target, reason in reasons.items() if reason is None]
    if not chosen:
        detail = "; ".join(f"{target.text!r}: {reason}" for target, reason in reasons.items())
        raise NothingCheckedError(f"there is no target to run on ({detail or 'only_targets is empty'})")
    return chosen


def _parsed(targets: str | Target | Iterable[str | Target]) -> list[Target]:
    several = isinstance(targets, Iterable) and not isinstance(targets, str)
    return [parse_target(target) for target in (targets if several else [targets])]  # type: ignore[arg-type, union-attr]
