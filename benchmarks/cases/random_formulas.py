"""Random formulas, each written for tedsl, PyTorch and JAX. A seed gives the same one everywhere."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]
"""Takes a library, ``tedsl.ops``, ``torch`` or ``jax.numpy``, and then the arrays."""


class Formula(NamedTuple):
    text: str
    function: Function
    shapes: Sequence[tuple[int, ...]]
    differentiated: tuple[int, ...] = ()
    scale: float = 1
    """About the size of its results, which an ending divides by: JAX alone flushes subnormal numbers."""


_FACTORS: dict[str, Function] = {
    "": lambda xp, x: x,
    "relu": lambda xp, x: xp.where(x > 0, x, 0.0),
    "tanh": lambda xp, x: xp.tanh(x),
    "square": lambda xp, x: x * x,
    "gaussian": lambda xp, x: xp.exp(-0.5 * x * x),
}
_DISTANCES: dict[str, Function] = {
    "squared": lambda xp, a, b: ((a - b) ** 2).sum(-1),
    "manhattan": lambda xp, a, b: abs(a - b).sum(-1),
    "chebyshev": lambda xp, a, b: _maximum(xp, abs(a - b), -1),
    "max_plus": lambda xp, a, b: _maximum(xp, a + b, -1),
    "intersection": lambda xp, a, b: xp.minimum(a, b).sum(-1),
}
_ENDINGS: dict[str, Function] = {
    "squares": lambda xp, x: (x * x).mean(),
    "tanh": lambda xp, x: xp.tanh(x).sum(),
    "logsumexp": lambda xp, x: _logsumexp(xp, x, -1).mean(),
    "logsumexp(0)": lambda xp, x: _logsumexp(xp, x, 0).mean(),
    "max": lambda xp, x: _maximum(xp, x, -1).mean(),
}


def draw(seed: int) -> Formula:
    """Seven in ten formulas end in a scalar, and are differentiated."""
    chance = random.Random(seed)
    family = chance.choice((_contraction, _contraction, _window, _pairwise, _short_axes, _masked, _permuted))
    text, function, shapes, _, scale = family(chance)
    text = f"{text} of {', '.join('x'.join(map(str, shape)) for shape in shapes)}"
    if chance.random() < 0.3:
        return Formula(text, function, shapes)
    name, ending = chance.choice(list(_ENDINGS.items()))
    positions = tuple(range(len(shapes)))
    return Formula(
        f"grad {name} {text}", lambda xp, *x: ending(xp, function(xp, *x) / scale), shapes, positions
    )


def _maximum(xp: Any, x: Any, axis: int) -> Any:
    return x.amax(axis) if xp.__name__ == "torch" else x.max(axis)


def _logsumexp(xp: Any, x: Any, axis: int) -> Any:
    if xp.__name__ == "jax.numpy":
        import jax

        return jax.nn.logsumexp(x, axis)
    return xp.logsumexp(x, axis)


def _between(chance: random.Random, low: float, high: float) -> float:
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def _rounded(chance: random.Random, size: float) -> int:
    """Sizes are as often powers of two, or multiples of 16, as they are odd."""
    size = max(size, 2)
    return chance.choice((round(size), 2 ** round(math.log2(size)), 16 * round(size / 16) or round(size)))


def _sizes(chance: random.Random, count: int, volume: float) -> list[int]:
    shares = [chance.uniform(0.25, 1) for _ in range(count)]
    return [_rounded(chance, volume ** (share / sum(shares))) for share in shares]


def _contraction(chance: random.Random) -> Formula:
    roles = chance.choice(("ikj", "ikj", "bikj", "bikj", "ilkj", "ikmj", "bik", "ik"))
    matrices = "j" in roles
    volume = _between(chance, 5e7, 6e8) if matrices else _between(chance, 2e6, 1e7)
    while True:
        sizes = dict(zip(roles, _sizes(chance, len(roles), volume), strict=True))
        terms = [[each for each in roles if each in own] for own in ("bilkm", "bkmj", "bilj")]
        if all(math.prod(sizes[each] for each in term) < 1.2e7 for term in terms):
            break
    for term in terms:
        if chance.random() < 0.4:
            chance.shuffle(term)
    subscripts = "{},{}->{}".format(*map("".join, terms))
    first, second = (chance.choice(("", "", *_FACTORS)) for _ in range(2))

    def function(xp: Any, a: Any, b: Any) -> Any:
        return xp.einsum(subscripts, _FACTORS[first](xp, a), _FACTORS[second](xp, b))

    shapes = [tuple(sizes[each] for each in term) for term in terms[:2]]
    return Formula(
        f"{subscripts} ({first}, {second})", function, shapes, scale=sizes["k"] * sizes.get("m", 1)
    )


def _window(chance: random.Random) -> Formula:
    height, width = chance.choice(((3, 3), (3, 3), (5, 5), (7, 7), (1, 1), (1, 9), (1, 31), (2, 2)))
    stride, is_padded, is_depthwise = chance.choice((1, 1, 2)), chance.random() < 0.6, chance.random() < 0.3
    top, left = (height // 2, width // 2) if is_padded else (0, 0)
    channels = _rounded(chance, _between(chance, 3, 128))
    filters = channels if is_depthwise else _rounded(chance, _between(chance, 8, 128))
    batch = chance.choice((1, 2, 4, 8))
    work = _between(chance, 1e7, 6e7) if is_depthwise else _between(chance, 5e7, 4e8)
    pixels = work * stride**2 / (height * width * filters * (1 if is_depthwise else channels))
    side = _rounded(chance, math.sqrt(min(pixels, 4e6 / max(channels, filters)) / batch)) + width
    rows, columns = ((side + 2 * pad - size) // stride + 1 for pad, size in ((top, height), (left, width)))

    def function(xp: Any, x: Any, w: Any) -> Any:
        groups = channels if is_depthwise else 1
        if xp.__name__ == "torch":
            return xp.nn.functional.conv2d(x, w, None, stride, (top, left), 1, groups)
        if xp.__name__ == "jax.numpy":
            from jax import lax

            padding = (top, top), (left, left)
            return lax.conv_general_dilated(x, w, (stride, stride), padding, feature_group_count=groups)
        import tedsl as te

        c, r, s = (te.reduce_axis((0, extent)) for extent in w.shape[1:])

        def element(n: Any, f: Any, i: Any, j: Any) -> Any:
            y, z = i * stride + r - top, j * stride + s - left
            value = x[n, f if is_depthwise else c, y, z]
            if is_padded:
                value = te.if_then_else(te.all(y >= 0, y < side, z >= 0, z < side), value, 0.0)
            return te.sum(value * w[f, c, r, s], axis=[c, r, s])

        return te.compute((batch, filters, rows, columns), element)

    shapes = (batch, channels, side, side), (filters, 1 if is_depthwise else channels, height, width)
    return Formula(
        f"convolution (stride {stride}{', padded' * is_padded})",
        function,
        shapes,
        scale=math.sqrt(math.prod(shapes[1][1:])),
    )


def _pairwise(chance: random.Random) -> Formula:
    name, distance = chance.choice(list(_DISTANCES.items()))
    depth = _rounded(chance, _between(chance, 2, 128))
    rows, columns = _sizes(chance, 2, _between(chance, 2e6, 2e7) / depth)
    shapes = (rows, depth), (columns, depth)
    return Formula(
        f"{name} distances", lambda xp, a, b: distance(xp, a[:, None], b[None]), shapes, scale=depth
    )


def _short_axes(chance: random.Random) -> Formula:
    shape = [chance.randint(2, 20) for _ in range(chance.choice((1, 2, 2)))]
    rows = _rounded(chance, _between(chance, 5e5, 4e6) / math.prod(shape))
    shape.insert(chance.choice((0, 0, 0, 1)), rows)
    lacking, axis = (chance.randrange(len(shape)) for _ in range(2))
    factor = chance.choice(list(_FACTORS))
    kind = chance.choice(("sum", "max", "logsumexp", "normalised"))

    def function(xp: Any, x: Any, y: Any) -> Any:
        value = _FACTORS[factor](xp, x - y)
        if kind == "normalised":
            return value / xp.sqrt((value * value).sum(axis, keepdims=True) + 1)
        return (
            value.sum(axis) if kind == "sum" else (_maximum if kind == "max" else _logsumexp)(xp, value, axis)
        )

    shapes = tuple(shape), tuple(1 if position == lacking else size for position, size in enumerate(shape))
    return Formula(
        f"{kind}({axis}) {factor} difference", function, shapes, scale=shape[axis] if kind == "sum" else 4
    )


def _masked(chance: random.Random) -> Formula:
    heads, depth = chance.choice((1, 2, 4, 12)), chance.choice((16, 24, 32, 64, 80))
    steps = _rounded(chance, math.sqrt(_between(chance, 3e5, 3e6) / heads))
    kind, is_softmax = chance.choice(("causal", "band", "blocks", "data")), chance.random() < 0.5

    def function(xp: Any, q: Any, k: Any, v: Any) -> Any:
        i, j = xp.arange(steps)[:, None], xp.arange(steps)
        visible = {
            "causal": lambda: i >= j,
            "band": lambda: (i - j < steps // 8) & (j - i < steps // 8),
            "blocks": lambda: i // 32 >= j // 32,
            "data": lambda: v[:, None, :, 0] > -0.5,
        }[kind]()
        scores = q @ k.swapaxes(-1, -2) / depth
        if not is_softmax:
            return xp.where(visible, scores, 0.0) @ v
        scores = xp.where(visible, scores, -math.inf)
        if xp.__name__ == "jax.numpy":
            import jax

            return jax.nn.softmax(scores, -1) @ v
        return xp.softmax(scores, -1) @ v

    return Formula(
        f"{kind} {'softmax' if is_softmax else 'linear'} attention",
        function,
        [(heads, steps, depth)] * 3,
        scale=4,
    )


def _permuted(chance: random.Random) -> Formula:
    sizes = _sizes(chance, chance.choice((2, 3, 3, 4)), _between(chance, 5e5, 4e6))
    letters = "abcd"[: len(sizes)]
    order = chance.sample(range(len(sizes)), len(sizes))
    subscripts = f"{''.join(letters[k] for k in order)}->{letters}"
    factor = chance.choice(list(_FACTORS))

    def function(xp: Any, x: Any, y: Any) -> Any:
        return x * _FACTORS[factor](xp, xp.einsum(subscripts, y))

    shapes = tuple(sizes), tuple(sizes[k] for k in order)
    return Formula(f"product with {factor} {subscripts}", function, shapes, scale=4)
