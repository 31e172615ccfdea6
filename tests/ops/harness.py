"""Run library functions, with their gradients, and compare them with PyTorch in float64."""

import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl.ir.dtypes import FLOATS, numpy_dtype
from tedsl.lang.evaluate import evaluate

# Half types are computed in float32 and rounded once, so half a unit in the last place is nearly all.
TOLERANCES = {
    "float64": {"rtol": 1e-11, "atol": 1e-12},
    "float32": {"rtol": 2e-5, "atol": 2e-6},
    "float16": {"rtol": 2**-11 * 1.05, "atol": 2e-6},
    "bfloat16": {"rtol": 2**-8 * 1.05, "atol": 2e-6},
}
exhaustive = pytest.mark.skipif(
    not os.environ.get("TEDSL_TEST_EXHAUSTIVE"), reason="takes minutes; set TEDSL_TEST_EXHAUSTIVE=1"
)
_random = np.random.default_rng(0)


def uniform(*shape, low=-2.0, high=2.0):
    return _random.uniform(low, high, shape)


def positive(*shape):
    return uniform(*shape, low=0.2, high=3.0)


def fractions(*shape):
    return uniform(*shape, low=0.05, high=0.95)


def integers(*shape, low=0, high):
    return np.asarray(_random.integers(low, high, shape))


def signs(*shape):
    return np.asarray(integers(*shape, high=2) * 2 - 1)


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    inputs: tuple
    constants: tuple = ()
    """The positions of floating inputs that get no gradient."""
    options: Mapping = MappingProxyType({})

    def arrays(self, dtype):
        return [x.astype(numpy_dtype(dtype)) if x.dtype.kind == "f" else x for x in self.inputs]

    @property
    def varied(self):
        return [k for k, x in enumerate(self.inputs) if x.dtype.kind == "f" and k not in self.constants]

    def reference(self, arrays, head=None):
        """Return PyTorch's result in float64, and then its gradients for ``head``."""
        tensors = [torch.tensor(x.astype("float64") if x.dtype.name in FLOATS else x) for x in arrays]
        varied = [tensors[k].requires_grad_() for k in self.varied]
        result = self.theirs(*tensors)
        gradients = [torch.zeros_like(x) for x in varied]
        if head is not None and result.requires_grad:
            head = torch.tensor(np.asarray(head, "float64"))
            gradients = torch.autograd.grad(result, varied, head, materialize_grads=True)
        return [x.detach().numpy() for x in (result, *gradients)]


def placeholders(arrays, sizes=None):
    """With ``sizes``, a dict, extents other than 1 become variables: one for each length."""

    def extent(length):
        return length if sizes is None or length == 1 else sizes.setdefault(length, te.var(f"n{length}"))

    return [te.placeholder([*map(extent, x.shape)], x.dtype, f"x{k}") for k, x in enumerate(arrays)]


def execute(outputs, inputs, target=None):
    """Return the values of ``outputs``: from a kernel, or with no target from the evaluator."""
    if target is None:
        return evaluate(list(outputs), inputs)
    # A kernel's outputs are distinct from each other and from its inputs.
    outputs = [te.compute(y.shape, y, "result") for y in outputs]
    kernel = te.build(te.auto_schedule(outputs, target=target), [*inputs, *outputs], target=target)
    results = kernel(*inputs.values())
    return list(results) if len(outputs) > 1 else [results]


def run(function, *arrays, target=None, grad=False, symbolic=False):
    """Return ``function`` of arrays, or with ``grad`` that and the gradient of its sum in the first."""
    arrays = [np.asarray(x) for x in arrays]
    inputs = placeholders(arrays, {} if symbolic else None)
    result = function(*inputs)
    outputs = [result, *te.gradient(te.ops.sum(result), inputs[:1])] if grad else [result]
    values = execute(outputs, dict(zip(inputs, arrays, strict=True)), target)
    return values if grad else values[0]


def compare(cases, dtype, target=None, symbolic=False):
    """Check the values and gradients of ``cases``, all computed by one kernel."""
    feed, checks, sizes = {}, [], {} if symbolic else None
    for case in cases:
        arrays = case.arrays(dtype)
        inputs = placeholders(arrays, sizes)
        feed.update(zip(inputs, arrays, strict=True))
        outputs, expected = [case.ours(*inputs)], case.reference(arrays)[:1]
        if expected[0].dtype.kind == "f" and case.varied:
            heads = np.random.default_rng(1).uniform(0.5, 1.5, expected[0].shape).astype(numpy_dtype(dtype))
            head = te.placeholder(outputs[0].shape, dtype, "head")
            feed[head] = heads
            outputs += te.gradient(outputs[0], [inputs[k] for k in case.varied], head)
            expected = case.reference(arrays, heads)
        names = [case.name, *(f"{case.name}, gradient {k}" for k in case.varied)]
        checks += zip(names, outputs, expected, strict=False)
    results = execute([output for _, output, _ in checks], feed, target)
    for (name, _, expected), result in zip(checks, results, strict=True):
        assert result.shape == expected.shape, name
        assert result.dtype.name == (dtype if expected.dtype.kind == "f" else expected.dtype.name), name
        np.testing.assert_allclose(result.astype("float64"), expected, err_msg=name, **TOLERANCES[dtype])
