"""Define a loss, read its plan, check its gradient, and time it."""

from __future__ import annotations

import timeit

import numpy as np

import tedsl as te
from tedsl import ops


def focal_loss(logits: te.Tensor, labels: te.Tensor, gamma: float = 2.0) -> te.Tensor:
    shifted = logits - ops.max(logits, axis=1, keepdims=True)
    log_p = shifted - ops.log(ops.sum(ops.exp(shifted), axis=1, keepdims=True))
    picked = te.compute(labels.shape, lambda i: log_p[i, labels[i]], name="picked")
    return ops.mean(-((1 - ops.exp(picked)) ** gamma) * picked)


def loss_in_numpy(logits: np.ndarray, labels: np.ndarray) -> float:
    shifted = logits - logits.max(axis=1, keepdims=True)
    picked = shifted[np.arange(len(labels)), labels] - np.log(np.exp(shifted).sum(axis=1))
    return float(np.mean(-((1 - np.exp(picked)) ** 2) * picked))


def main() -> None:
    random = np.random.default_rng(0)
    logits = random.standard_normal((2048, 1024), dtype="float32")
    labels = random.integers(0, 1024, 2048)

    step = te.jit(te.value_and_grad(focal_loss))
    print("The memory plan of a focal loss and its gradient, for 8 MB of logits:")
    print(te.report.inspect(step, logits, labels).plan(), end="\n\n")

    loss, gradient = step(logits, labels)
    np.testing.assert_allclose(loss, loss_in_numpy(logits, labels), rtol=1e-5)
    print(f"loss {loss:.6f}, as in NumPy; gradient of shape {gradient.shape}")

    te.testing.check_grad(focal_loss, logits[:4, :6], labels[:4] % 6, only_targets=["llvm"])
    print("the gradient matches finite differences")

    ours = min(timeit.repeat(lambda: step(logits, labels), number=10, repeat=10)) / 10
    numpy = min(timeit.repeat(lambda: loss_in_numpy(logits, labels), number=1, repeat=10))
    print(f"loss and gradient: {ours * 1e3:.2f} ms; NumPy, for the loss alone: {numpy * 1e3:.2f} ms")
    print("\nTo read the loops: tedsl show examples/quickstart.py:focal_loss f32:8,1024 i64:8 --grad --ir")


if __name__ == "__main__":
    main()
