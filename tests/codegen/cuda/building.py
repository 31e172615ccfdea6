"""Build CUDA kernels, by hand or from the templates."""

import warnings

import numpy as np

import tedsl as te
from tedsl.driver.packaging import package
from tedsl.runtime.cuda.kernel import CudaKernel
from tedsl.target import parse_target
from tests.devices import CUDA

EMULATED = "cuda -emulate -arch=sm_90"


def bind(stage, **loops):
    """``bind(s[t], blockIdx_x=outer, threadIdx_x=inner)``."""
    for tag, loop in loops.items():
        stage.bind(loop, te.thread_axis(tag.replace("_", ".")))


def spread(stage, threads=32):
    block, thread = stage.split(stage.fuse(*stage.op.axis), threads)
    bind(stage, blockIdx_x=block, threadIdx_x=thread)


def build(schedule, args, target=CUDA):
    with warnings.catch_warnings():
        warnings.simplefilter("error", te.PlacementWarning)
        return te.build(schedule, args, target=target)


def automatic(inputs, outputs, target=CUDA):
    return build(te.auto_schedule(outputs, target=target), [*inputs, *outputs], target)


def with_source(kernel, source):
    """Return a kernel with edited text, for the emulator."""
    assert source != kernel.get_source()
    return CudaKernel(package(kernel.program._replace(source=source), parse_target(EMULATED)))


def whole_numbers(*shape, dtype="float32"):
    """Values whose sums and products are exact in any order."""
    return np.random.default_rng(len(shape)).integers(-4, 5, shape).astype(dtype)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype="float32")
