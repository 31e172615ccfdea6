"""Make the kernel that an artifact holds. Only its own back end is imported."""

from __future__ import annotations

import os

from tedsl.runtime.artifact import MAGIC, Artifact, decode
from tedsl.runtime.kernel import Kernel, as_path


def kernel_from(artifact: Artifact) -> Kernel:
    if artifact.target.kind == "cuda":
        from tedsl.runtime.cuda.kernel import CudaKernel

        return CudaKernel(artifact)
    from tedsl.runtime.cpu.kernel import CpuKernel

    return CpuKernel(artifact)


def load(path: str | os.PathLike[str]) -> Kernel:
    """Return the kernel that ``Kernel.export`` wrote. The file holds code: load only what you trust."""
    path = as_path(path)
    with open(path, "rb") as file:
        data = file.read(len(MAGIC))
        return kernel_from(decode(data + file.read() if data == MAGIC else data, repr(path)))
