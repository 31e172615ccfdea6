"""Run a loss and its gradient through rewrites, and then through the NumPy evaluator."""

import numpy as np

import tedsl as te
from tedsl import ops
from tedsl.ir.walk import post_order
from tedsl.lang.evaluate import evaluate
from tedsl.rewrite import DEFAULT_REWRITES, REWRITES
from tests.autodiff.reference import operations, placeholders


def rewritten(outputs, names=DEFAULT_REWRITES):
    for name in names:
        outputs = REWRITES[name](outputs)
    return list(outputs)


def with_gradient(fn, tensors):
    """Return the output, and the gradient of a weighted sum of it with respect to the first input."""
    output = fn(*tensors)
    weights = te.compute(output.shape, lambda *i: (1 + sum(i, te.const(0))).astype(output.dtype))
    return [output, *te.gradient(output, tensors[:1], weights)]


def results(fn, arrays, names=DEFAULT_REWRITES, float64=False):
    tensors = placeholders(arrays)
    outputs = rewritten(with_gradient(fn, tensors), names)
    return evaluate(outputs, dict(zip(tensors, arrays, strict=True)), float64=float64)


def assert_close(actual, expected, rtol, atol=0):
    for each, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=rtol, atol=atol)


def calls(outputs, function, rank=2):
    """Count the calls of ``function`` in loops of ``rank`` or more axes."""
    return sum(
        getattr(node, "function", None) == function and len(node.free) >= rank
        for op in operations(outputs)
        for node in post_order(op.expressions)
    )


def reductions(outputs):
    return [op.reduction.reducer.name for op in operations(outputs) if getattr(op, "reduce_axis", ())]


def pick(x, labels):
    return te.compute(labels.shape, lambda i: x[i, labels[i]])


def naive_softmax(x, axis=1):
    return ops.exp(x) / ops.sum(ops.exp(x), axis, keepdims=True)


def naive_logsumexp(x, axis=1):
    return ops.log(ops.sum(ops.exp(x), axis))


def shifted_log_softmax(x):
    shifted = x - ops.max(x, 1, keepdims=True)
    return shifted - ops.log(ops.sum(ops.exp(shifted), 1, keepdims=True))
