"""Put a user's CUDA C beside the generated kernels, so that neither sees the other's names."""

from __future__ import annotations

import re

from tedsl.ir.foreign import Foreign

_LINKAGE = re.compile(r'\bextern\s+"C"\s*(?=(?:\w+\s+)*__global__\b)')
_LAUNCH_BOUNDS = re.compile(r"\b__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")
_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)


def namespace_of(function: Foreign) -> str:
    return function.symbol.partition("::")[0]


def definition(function: Foreign) -> str:
    """A ``__global__`` function becomes a device function, which each thread of a generated kernel calls."""
    assert function.source is not None
    source = _LAUNCH_BOUNDS.sub("", _LINKAGE.sub("", function.source))
    source = re.sub(r"\b__global__\b", "__device__", source).strip("\n")
    ends = (f"#undef {name}" for name in dict.fromkeys(_MACRO.findall(source)))
    return "\n".join((f"namespace {namespace_of(function)} {{", source, "}", *ends))
