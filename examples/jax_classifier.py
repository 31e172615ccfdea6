"""Train a small JAX model with a tedsl loss, and time that loss against jax.numpy's inside jax.jit."""

import sys
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

import tedsl.jax
from tedsl import nn

ROWS, FEATURES, CLASSES = (64, 16, 10) if "--small" in sys.argv else (1024, 64, 10_000)


@tedsl.jax.op
def fused_loss(hidden: tedsl.Tensor, weight: tedsl.Tensor, labels: tedsl.Tensor) -> tedsl.Tensor:
    return nn.linear_cross_entropy(hidden, weight, labels)


def plain_loss(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(hidden @ weight.T), labels[:, None], 1).mean()


def train(loss: Callable) -> tuple[list[float], float]:
    keys = jax.random.split(jax.random.key(0), 4)
    x, labels = jax.random.normal(keys[0], (ROWS, FEATURES)), jax.random.randint(keys[1], (ROWS,), 0, CLASSES)
    parameters = [
        0.1 * jax.random.normal(key, (n, FEATURES))
        for key, n in zip(keys[2:], (FEATURES, CLASSES), strict=True)
    ]

    @jax.jit
    def step(parameters: list[jax.Array]) -> tuple:
        value, gradients = jax.value_and_grad(lambda p: loss(jnp.tanh(x @ p[0]), p[1], labels))(parameters)
        return value, [each - 2 * gradient for each, gradient in zip(parameters, gradients, strict=True)]

    curve = []
    for _ in range(20):
        value, parameters = step(parameters)
        curve.append(float(value))
    return curve, min(timeit.repeat(lambda: jax.block_until_ready(step(parameters)), number=1, repeat=10))


(ours, our_time), (theirs, their_time) = train(fused_loss), train(plain_loss)
assert ours[-1] < ours[0] and all(abs(a - b) < 1e-3 for a, b in zip(ours, theirs, strict=True))
print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}")
print(f"a step takes {our_time * 1e3:.2f} ms with tedsl, and {their_time * 1e3:.2f} ms with jax.numpy")
