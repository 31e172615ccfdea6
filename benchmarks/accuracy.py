"""Measure the error of each floating function on the CPU, in ULP against mpmath.

Prints the table of docs/accuracy.md, and exits with 1 if a function exceeds its bound.
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import mpmath as mp
import numpy as np

import tedsl as te
from tedsl import ops
from tedsl.target import parse_target
from tedsl.target.host import why_not_runnable

DTYPES = ("float32", "float64")
X86_TARGETS = {"AVX-512": "llvm -mcpu=x86-64-v4", "AVX2": "llvm -mcpu=haswell", "SSE2": "llvm -mcpu=x86-64"}


class Function(NamedTuple):
    exact: Callable
    low: float = -np.inf
    high: float = np.inf
    arguments: int = 1
    bound: float = 4
    ours: Callable | None = None
    """If it is not the function of that name in ``ops``."""


def exact_fmod(x: mp.mpf, y: mp.mpf) -> mp.mpf:
    with mp.workprec(2200):
        return x - y * int(x / y)


FUNCTIONS = {
    "exp": Function(mp.exp, -750, 710, bound=2),
    "exp2": Function(lambda x: 2**x, -1080, 1024),
    "expm1": Function(mp.expm1, -750, 710),
    "log": Function(mp.log, 0, bound=2),
    "log1p": Function(mp.log1p, -1),
    "log2": Function(lambda x: mp.log(x, 2), 0),
    "log10": Function(mp.log10, 0),
    "power": Function(mp.power, 0, arguments=2),
    "sqrt": Function(mp.sqrt, 0, bound=0.5),
    "rsqrt": Function(lambda x: 1 / mp.sqrt(x), 0),
    "sigmoid": Function(lambda x: 1 / (1 + mp.exp(-x)), -750, 750),
    "erf": Function(mp.erf, -7, 7),
    "sin": Function(mp.sin),
    "cos": Function(mp.cos),
    "tan": Function(mp.tan),
    "asin": Function(mp.asin, -1, 1),
    "acos": Function(mp.acos, -1, 1),
    "atan": Function(mp.atan),
    "atan2": Function(mp.atan2, arguments=2),
    "sinh": Function(mp.sinh, -711, 711),
    "cosh": Function(mp.cosh, -711, 711),
    "tanh": Function(mp.tanh, -750, 750),
    "asinh": Function(mp.asinh),
    "acosh": Function(mp.acosh, 1),
    "atanh": Function(mp.atanh, -1, 1),
    "fmod": Function(exact_fmod, arguments=2, bound=0),
}
SPECIAL_FUNCTIONS = {
    "logit": Function(lambda x: mp.log(x / (1 - x)), 0, 1),
    "erfc": Function(mp.erfc, -7, 28, bound=8),
    "erfcx": Function(lambda x: mp.erfc(x) * mp.exp(x * x), -27, 1e9, bound=8),
    "erfinv": Function(mp.erfinv, -1, 1, bound=8),
    "ndtr": Function(mp.ncdf, -40, 10, bound=8),
    "log_ndtr": Function(
        lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)), -1e9, 40, bound=8
    ),
    "lgamma": Function(mp.loggamma, 0, bound=8),
    "digamma": Function(mp.digamma, 0, bound=8),
    "polygamma": Function(lambda x: mp.psi(1, x), 0, bound=8, ours=lambda x: ops.polygamma(1, x)),
    "i0e": Function(lambda x: mp.besseli(0, abs(x)) * mp.exp(-abs(x)), bound=8),
    "i1e": Function(lambda x: mp.sign(x) * mp.besseli(1, abs(x)) * mp.exp(-abs(x)), bound=8),
    "gelu": Function(lambda x: x * mp.ncdf(x), -12, 1e9, bound=8),
    "silu": Function(lambda x: x / (1 + mp.exp(-x)), -80, 1e9),
}
ALL_FUNCTIONS = FUNCTIONS | SPECIAL_FUNCTIONS


def runnable_targets() -> dict[str, str]:
    """Return a target for each kind of code that this machine can run, by a short name."""
    if parse_target("llvm").machine != "x86_64":
        return {"NEON": "llvm"}
    return {name: text for name, text in X86_TARGETS.items() if not why_not_runnable(parse_target(text))}


def sample(name: str, dtype: str, count: int, random: np.random.Generator) -> Sequence[np.ndarray]:
    """Return ``count`` values for each argument: of every magnitude, and dense where errors peak."""
    function, limits = ALL_FUNCTIONS[name], np.finfo(dtype)

    def draw() -> np.ndarray:
        signs = random.choice([-1, 1], count)
        kinds = [
            signs * 2 ** random.uniform(limits.minexp - limits.nmant, limits.maxexp, count),
            signs * (1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-limits.nmant, 0, count)),
            random.integers(1, 10**6, count) * (np.pi / 2),
            *(random.uniform(-size, size, count) for size in (1, 2, 6, 1.5 * limits.maxexp)),
        ]
        values = np.concatenate(kinds).astype(dtype)
        inside = values[(function.low < values) & (values < function.high) & (values != 0)]
        return np.resize(random.permutation(inside), count)

    arguments = [draw() for _ in range(function.arguments)]
    if name == "power":
        # Exponents that spread the results over the whole range.
        logarithms = np.log2(arguments[0].astype(np.float64))
        wanted = random.uniform(limits.minexp - limits.nmant, limits.maxexp, count)
        arguments[1] = (wanted / np.where(logarithms == 0, 1, logarithms)).astype(dtype)
    return arguments


def exact_values(name: str, arguments: Sequence[np.ndarray]) -> Sequence[mp.mpf]:
    with mp.workprec(120):
        points = zip(*(argument.tolist() for argument in arguments), strict=True)
        return [ALL_FUNCTIONS[name].exact(*map(mp.mpf, point)) for point in points]


def worst_error(results: np.ndarray, exact: Sequence[mp.mpf]) -> float:
    """Return the greatest error, in units of the last place of the exact value."""
    limits = np.finfo(results.dtype)
    worst = 0.0
    for result, value in zip(results.tolist(), exact, strict=True):
        if np.isinf(result) and value * np.sign(result) > float(limits.max):
            continue
        exponent = max(mp.frexp(value)[1] - 1, limits.minexp) if value else limits.minexp
        worst = np.maximum(worst, float(mp.ldexp(abs(result - value), limits.nmant - exponent)))
    return float(worst)


def compile_function(
    name: str, arity: int, dtype: str, target: str, count: int, lanes: int = 16
) -> te.Kernel:
    inputs = [te.placeholder((count,), dtype, f"x{k}") for k in range(arity)]
    function = (name in ALL_FUNCTIONS and ALL_FUNCTIONS[name].ours) or getattr(ops, name)
    result = te.compute((count,), lambda i: function(*(each[i] for each in inputs)))
    schedule = te.create_schedule(result.op)
    if lanes > 1:
        schedule[result].vectorize(schedule[result].split(result.op.axis[0], factor=lanes)[1])
    return te.build(schedule, [*inputs, result], target)


def measure(name: str, dtype: str, targets: Iterable[str], count: int) -> list[float]:
    """Return the worst error on each of ``targets``."""
    arguments = sample(name, dtype, count, np.random.default_rng(0))
    exact = exact_values(name, arguments)
    kernels = [compile_function(name, len(arguments), dtype, target, count) for target in targets]
    return [worst_error(kernel(*arguments), exact) for kernel in kernels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="for each function and dtype")
    parser.add_argument("--only", nargs="+", choices=ALL_FUNCTIONS, default=ALL_FUNCTIONS, metavar="FUNCTION")
    options = parser.parse_args()
    targets = runnable_targets()
    columns = [f"{dtype} {name}" for dtype in DTYPES for name in targets]
    print("| Function | " + " | ".join(columns) + " |\n|---" + "|--:" * len(columns) + "|")
    within_bounds = True
    for name in options.only:
        errors = [
            error for dtype in DTYPES for error in measure(name, dtype, targets.values(), options.samples)
        ]
        print(f"| `{name}` | " + " | ".join(f"{error:.2f}" for error in errors) + " |", flush=True)
        within_bounds &= all(error <= ALL_FUNCTIONS[name].bound for error in errors)
    return 0 if within_bounds else 1


if __name__ == "__main__":
    sys.exit(main())
