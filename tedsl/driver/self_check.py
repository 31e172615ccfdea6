"""Try the matrix instructions on the device, before a schedule relies on them.

The compiler and the emulator both follow the PTX manual, so a misreading would pass every emulated test.
"""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from tedsl.driver.kernels import cached_kernel, compile_function
from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.driver.program import Program
    from tedsl.schedules.schedule import Schedule

_LAYOUTS = (("bfloat16", ("ik", "kj")), ("float16", ("ki", "jk")))
"""Each instruction, and each factor loaded both as it lies and transposed."""
_TF32_LAYOUTS = (("float32", ("ik", "kj")), ("float32", ("ki", "jk")))
WITHOUT_MATRIX_INSTRUCTIONS = {"tensor_cores": False}
_FIRST_WITH_MMA = 80
_SIZES = {"i": 40, "j": 56, "k": 72}


def build_trusted(program: Program) -> Kernel:
    """Return the default kernel, or one without matrix instructions if they fail on this GPU."""
    kernel, target = program.build(), program.target
    if target.kind == "cuda" and "mma.sync" in kernel.get_source() and _fail_here(target):
        return program.build(WITHOUT_MATRIX_INSTRUCTIONS)
    return kernel


def is_distrusted(schedule: Schedule, target: Target) -> bool:
    """Whether ``schedule`` uses matrix instructions, and they fail on this GPU."""
    from tedsl.schedules.intrinsics import MATRIX_INSTRUCTIONS

    used = {stage._tensorized.intrinsic for stage in schedule.stages if stage._tensorized}
    return any(each in used and each.runs_on(target) for each in MATRIX_INSTRUCTIONS) and _fail_here(target)


def with_scalar_loops(schedule: Schedule) -> Schedule:
    """Return a copy without the instructions that the check tries. The marked loops then run as they are."""
    from tedsl.schedules.intrinsics import MatrixInstruction

    copy = schedule.trace.replay(schedule._given)
    for stage in copy.stages:
        if stage._tensorized and isinstance(stage._tensorized.intrinsic, MatrixInstruction):
            stage.serial(stage._tensorized.axis)
        if stage._buffers > 1:
            stage.double_buffer(1)
    return copy


def _fail_here(target: Target) -> bool:
    """Nothing is tried for a kernel that is only compiled here, to run on another machine."""
    if not _has_device(target):
        return False
    from tedsl.runtime.cuda.streams import relaxed_capture

    with relaxed_capture():
        return not matrix_instructions_work(target)


def _has_device(target: Target) -> bool:
    from tedsl.runtime.cuda.kernel import device_arch

    return not target.emulate and (device_arch() or 0) >= _FIRST_WITH_MMA


def _layouts(target: Target) -> tuple[tuple[str, tuple[str, str]], ...]:
    return _LAYOUTS + (_TF32_LAYOUTS if "tf32" in target.features else ())


@functools.cache
def matrix_instructions_work(target: Target) -> bool:
    """Whether ``mma``, ``ldmatrix`` and ``cp.async`` give what their scalar loops would. If not, warn.

    The first call for a target runs a few small products on it, and waits for them.
    """
    numbers = np.random.default_rng(0)
    arrays: list[Any] = []
    expected = []
    for dtype, terms in _layouts(target):
        # Whole numbers, whose sums are exact in any order.
        factors = [numbers.integers(-8, 9, [_SIZES[axis] for axis in term]) for term in terms]
        arrays += [each.astype(numpy_dtype(dtype)) for each in factors]
        expected.append(np.einsum(f"{','.join(terms)}->ij", *factors))
    results = cached_kernel(["self-check"], target, lambda: _products(target))(*arrays)
    compared = zip(_layouts(target), results, expected, strict=True)
    wrong = dict.fromkeys(dtype for (dtype, _), a, b in compared if not np.array_equal(a, b))
    if wrong:
        message = (
            f"tensor cores gave a wrong {' and '.join(wrong)} product on {target}, so tedsl does without them"
        )
        warnings.warn(
            f"{message}; please report this, with the output of `tedsl doctor`", RuntimeWarning, stacklevel=2
        )
    return not wrong


def _products(target: Target) -> Artifact:
    from tedsl import ops
    from tedsl.driver.verification import lower_verified
    from tedsl.lang.declare import placeholder
    from tedsl.schedules.templates import apply_template

    inputs, outputs = [], []
    for dtype, terms in _layouts(target):
        factors = [placeholder([_SIZES[axis] for axis in term], dtype) for term in terms]
        inputs += factors
        outputs.append(ops.einsum(f"{','.join(terms)}->ij", *(each.astype("float32") for each in factors)))
    return compile_function(
        lower_verified(apply_template(outputs, target), [*inputs, *outputs], target), target
    )
