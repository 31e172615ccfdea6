"""From loop IR to a loaded kernel, through the disk cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tedsl.errors import TargetError
from tedsl.runtime import cache
from tedsl.runtime.artifact import Artifact, decode, encode
from tedsl.runtime.kernel import Kernel
from tedsl.runtime.loading import kernel_from
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.ir.stmt import Function


def compile_function(function: Function, target: Target) -> Artifact:
    from tedsl.driver.packaging import package

    if target.kind == "cuda":
        from tedsl.codegen.pipeline import emit_cuda

        return package(emit_cuda(function, target), target)
    from tedsl.codegen.pipeline import emit_llvm

    return package(emit_llvm(function, target), target)


def cached_kernel(parts: Sequence[str], target: Target, make: Callable[[], Artifact]) -> Kernel:
    """Return the kernel that ``parts`` identify: from the disk, or else from ``make``."""
    machine = ascii({**vars(target), "features": sorted(target.features)})
    key = cache.make_key(*parts, machine, cache.compiler_version())
    stored = cache.read(key)
    if stored is not None:
        with contextlib.suppress(TargetError):
            return kernel_from(decode(stored, "the cached kernel"))
    artifact = make()
    cache.write(key, encode(artifact))
    return kernel_from(artifact)
