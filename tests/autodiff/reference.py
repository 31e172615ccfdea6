"""Compare gradients with PyTorch's, and with finite differences, through the NumPy evaluator."""

import numpy as np

import tedsl as te
from tedsl.lang.evaluate import evaluate
from tedsl.lang.graph import topological_order


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def placeholders(arrays):
    return [te.placeholder(array.shape, array.dtype, f"a{k}") for k, array in enumerate(arrays)]


def run(fn, *arrays):
    arrays = [np.asarray(array) for array in arrays]
    tensors = placeholders(arrays)
    return evaluate(fn(*tensors), dict(zip(tensors, arrays, strict=True)))


def pulled_back(fn, arrays):
    """Return the output, the feed, a random head, and the gradient of each floating input."""
    tensors = placeholders(arrays)
    feed = dict(zip(tensors, arrays, strict=True))
    output = fn(*tensors)
    head = te.placeholder(output.shape, output.dtype, "head")
    weights = normal(*output.shape, seed=99).astype(output.dtype)
    inputs = [tensor for tensor in tensors if tensor.dtype.startswith("float")]
    gradients = evaluate(te.gradient(output, inputs, head), feed | {head: weights})
    return output, feed, weights, dict(zip(inputs, gradients, strict=True))


def assert_matches_torch(fn, torch_fn, *arrays):
    import torch

    arrays = [np.asarray(array) for array in arrays]
    *_, weights, gradients = pulled_back(fn, arrays)
    leaves = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    expected = torch.autograd.grad(torch_fn(*leaves), wanted, torch.tensor(weights), materialize_grads=True)
    for actual, each in zip(gradients.values(), expected, strict=True):
        np.testing.assert_allclose(actual, each.numpy(), rtol=1e-9, atol=1e-12)


def assert_matches_differences(fn, *arrays):
    """Check the slope along two random directions for each input."""
    output, feed, weights, gradients = pulled_back(fn, [np.asarray(array) for array in arrays])
    for tensor, gradient in gradients.items():
        for seed in 5, 6:
            step = 1e-6 * normal(*tensor.shape, seed=seed)
            above, below = (evaluate(output, feed | {tensor: feed[tensor] + s}) for s in (step, -step))
            slope = np.sum((above - below) * weights) / 2e-6
            np.testing.assert_allclose(np.sum(gradient * step) / 1e-6, slope, rtol=1e-5, atol=1e-7)


def operations(tensors):
    return topological_order(tensor.op for tensor in tensors)


def added_operations(output, gradients):
    """Return the operations that the gradients need and the output does not."""
    forward = set(operations([output]))
    return [op for op in operations(gradients) if op not in forward]
