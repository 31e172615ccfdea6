"""Try the matrix instructions on the device, before a default schedule relies on them.

The compiler and the emulator both follow the PTX manual, so a misreading would pass every emulated test.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from tedsl.driver.build import cached_kernel, compile_function
from tedsl.driver.program import Program
from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime.artifact import Artifact
from tedsl.runtime.kernel import Kernel
from tedsl.target import Target

_LAYOUTS = {"bfloat16": ("ik", "kj"), "float16": ("ki", "jk")}
"""Each instruction, and each factor loaded both as it lies and transposed."""
WITHOUT_MATRIX_INSTRUCTIONS = {"tensor_cores": False}
_SIZES = {"i": 40, "j": 56, "k": 72}


def build_trusted(program: Program) -> Kernel:
    """Return the default kernel, or one without matrix instructions if they fail on this GPU."""
    kernel, target = program.build(), program.target
    if target.kind == "cuda" and not target.emulate and "mma.sync" in kernel.get_source():
        from tedsl.runtime.cuda.streams import relaxed_capture

        with relaxed_capture():
            if not matrix_instructions_work(target):
                return program.build(WITHOUT_MATRIX_INSTRUCTIONS)
    return kernel


@functools.cache
def matrix_instructions_work(target: Target) -> bool:
    """Whether ``mma``, ``ldmatrix`` and ``cp.async`` give what their scalar loops would. If not, warn.

    The first call for a target runs two small products on it, and waits for them.
    """
    numbers = np.random.default_rng(0)
    arrays: list[Any] = []
    expected = []
    for dtype, terms in _LAYOUTS.items():
        # Whole numbers, whose sums are exact in any order.
        factors = [numbers.integers(-8, 9, [_SIZES[axis] for axis in term]) for term in terms]
        arrays += [each.astype(numpy_dtype(dtype)) for each in factors]
        expected.append(np.einsum(f"{','.join(terms)}->ij", *factors))
    results = cached_kernel(["self-check"], target, lambda: _products(target))(*arrays)
    wrong = [
        dtype for dtype, a, b in zip(_LAYOUTS, results, expected, strict=True) if not np.array_equal(a, b)
    ]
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
    for dtype, terms in _LAYOUTS.items():
        factors = [placeholder([_SIZES[axis] for axis in term], dtype) for term in terms]
        inputs += factors
        outputs.append(ops.einsum(f"{','.join(terms)}->ij", *(each.astype("float32") for each in factors)))
    return compile_function(
        lower_verified(apply_template(outputs, target), [*inputs, *outputs], target), target
    )
