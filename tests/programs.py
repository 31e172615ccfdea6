"""Build and run a program in one step, for tests of the compiler."""

import numpy as np

import tedsl as te
from tedsl.ir.dtypes import numpy_dtype
from tedsl.lang.graph import input_placeholders


def whole_numbers(shape, dtype="float32", seed=0):
    """Data on which sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(numpy_dtype(dtype))


def run(outputs, inputs, schedule=None, target="llvm"):
    """Return the outputs under ``schedule``, or the plain one. ``inputs`` maps placeholders to values."""
    listed = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    kernel = te.build(schedule or te.create_schedule(listed), [*inputs, *listed], target=target)
    return kernel(*(np.asarray(values, numpy_dtype(tensor.dtype)) for tensor, values in inputs.items()))


def loops(schedule, target="llvm"):
    """Return the lowered text of a schedule, with its inputs and outputs as arguments."""
    outputs = [tensor for op in schedule.outputs for tensor in op.outputs]
    return str(te.lower(schedule, [*input_placeholders(outputs), *outputs], target=target))
