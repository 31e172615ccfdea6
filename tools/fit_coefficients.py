"""Derive the constants of the math functions, and write codegen/math/coefficients.py.

Run ``python tools/fit_coefficients.py`` after changing a fit, then ``benchmarks/accuracy.py``.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp

mp.mp.prec = 400
OUTPUT = Path(__file__).parent.parent / "codegen" / "math" / "coefficients.py"
PRECISION = {"float32": 24, "float64": 53}
GRID_POINTS = 300


class Fit(NamedTuple):
    """Approximate ``function`` on ``[low, high]``; ``weight`` turns its error into the result's."""

    formula: str
    function: Callable
    weight: Callable
    low: float
    high: float
    terms: dict[str, int]


def exp_fit(bound: float, terms: int) -> Fit:
    return Fit(
        "exp(x) = 1 + x + x**2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.exp(x),
        -bound,
        bound,
        terms,
    )


def odd_fit(formula: str, function: Callable[[mp.mpf], mp.mpf], bound: float, terms: int) -> Fit:
    """Fit ``function(x) = x function'(0) + x**3 P(x**2)``."""
    slope = mp.diff(function, 0)
    return Fit(
        formula,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - slope) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        bound**2,
        terms,
    )


def log_erfc_fit(bound: float, terms: int) -> Fit:
    # The weight has a floor, so that the error stays small enough for exp to pass it on linearly.
    return Fit(
        "log(erfc(1 + x)) = P(x)",
        lambda x: mp.log(mp.erfc(1 + x)),
        lambda x: mp.erfc(1 + x) / mp.erf(1 + x) + 100 * mp.erfc(1 + bound),
        0,
        bound,
        terms,
    )


def both(single: Fit, double: Fit) -> dict[str, Fit]:
    return {"float32": single, "float64": double}


QUARTER_PI = 0.787
FITS = [
    ("exp", exp_fit(0.3467, both(5, 10))),
    ("exp_sixteenth", exp_fit(0.02175, both(2, 5))),
    ("sinh", odd_fit("sinh(x) = x + x**3 P(x**2)", mp.sinh, 1, both(4, 7))),
    (
        "erf",
        Fit(
            "erf(x) = x + x P(x**2)",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
            0,
            1,
            both(7, 12),
        ),
    ),
    ("log_erfc", log_erfc_fit(3, {"float32": 6})),
    ("log_erfc", log_erfc_fit(5, {"float64": 17})),
    (
        "log1p",
        Fit(
            "log(1 + x) = x + x**2 P(x)",
            lambda x: (mp.log1p(x) - x) / x**2,
            lambda x: x**2 / abs(mp.log1p(x)),
            -0.25,
            0.5,
            {"float32": 9},
        ),
    ),
    ("atanh", odd_fit("2 atanh(x) = 2 x + x**3 P(x**2)", lambda x: 2 * mp.atanh(x), 0.2, {"float64": 7})),
    (
        "atanh_tail",
        Fit(
            "2 atanh(x) = 2 x + 2/3 x**3 + x**5 P(x**2)",
            lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2,
            0,
            0.04,
            both(3, 8),
        ),
    ),
    ("sin", odd_fit("sin(x) = x + x**3 P(x**2)", mp.sin, QUARTER_PI, both(3, 6))),
    (
        "cos",
        Fit(
            "cos(x) = 1 + x**2 P(x**2)",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            0,
            QUARTER_PI**2,
            both(4, 7),
        ),
    ),
    ("tan", odd_fit("tan(x) = x + x**3 P(x**2)", mp.tan, QUARTER_PI, both(7, 14))),
    ("asin", odd_fit("asin(x) = x + x**3 P(x**2)", mp.asin, 0.5, both(5, 12))),
    ("atan", odd_fit("atan(x) = x + x**3 P(x**2)", mp.atan, 1, both(8, 20))),
]


def rounded(value: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +value


def minimax(
    points: Sequence[mp.mpf], values: Sequence[mp.mpf], weights: Sequence[mp.mpf], terms: int
) -> Sequence[mp.mpf]:
    """Return the coefficients with the least greatest weighted error, by Remez's exchange."""
    chosen = [(3 * k + 1) * len(points) // (3 * terms + 3) for k in range(terms + 1)]
    for _ in range(30):
        rows = [
            [points[i] ** p for p in range(terms)] + [(-1) ** k / weights[i]] for k, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in chosen]))
        errors = weighted_errors(coefficients, points, values, weights)
        if max(map(abs, errors)) < 1.01 * abs(level):
            return coefficients
        chosen = alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the exchange did not converge")


def weighted_errors(
    coefficients: Sequence[mp.mpf],
    points: Sequence[mp.mpf],
    values: Sequence[mp.mpf],
    weights: Sequence[mp.mpf],
) -> Sequence[mp.mpf]:
    triples = zip(points, values, weights, strict=True)
    return [(mp.polyval(coefficients[::-1], x) - value) * weight for x, value, weight in triples]


def alternating_peaks(errors: Sequence[mp.mpf], count: int) -> list[int]:
    peaks = [0]
    for i, error in enumerate(errors):
        if error * errors[peaks[-1]] < 0:
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def fit_polynomial(fit: Fit, dtype: str) -> Any:
    """Round one coefficient at a time, and let the later ones make up for it."""
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    points = [middle - radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * GRID_POINTS)) for k in range(GRID_POINTS)]
    values, weights = [fit.function(x) for x in points], [fit.weight(x) for x in points]
    terms = fit.terms[dtype]
    coefficients = minimax(points, values, weights, terms)
    sample = list(zip(points, weights, strict=True))[::10]
    for power in range(terms):
        lost = coefficients[power] - rounded(coefficients[power], PRECISION[dtype])
        coefficients[power] -= lost
        if later := range(power + 1, terms):
            basis = mp.matrix([[w * x**p for p in later] for x, w in sample])
            shifts = mp.lu_solve(basis, mp.matrix([w * lost * x**power for x, w in sample]))
            for p, shift in zip(later, shifts, strict=True):
                coefficients[p] += shift
    error = max(map(abs, weighted_errors(coefficients, points, values, weights)))
    return tuple(map(float, coefficients)), float(error * 2 ** PRECISION[dtype])


def parts(value: mp.mpf, *widths: int) -> Sequence[float]:
    """Split ``value`` into floats of so many significant bits each."""
    result = []
    for width in widths:
        result.append(float(rounded(value, width)))
        value -= result[-1]
    return tuple(result)


def constants() -> Iterator[tuple[str, Any, str]]:
    """Yield the name, value and description of each constant."""
    yield "EXP2_SIXTEENTHS", tuple(float(2 ** (mp.mpf(j) / 16)) for j in range(16)), "``2**(j / 16)``."
    yield (
        "LOG_2_PARTS",
        {"float32": parts(mp.log(2), 14, 24), "float64": parts(mp.log(2), 32, 53)},
        "The first part is a little too large, and short enough for its products with exponents to be exact.",
    )
    for name, value in ("LOG10_E", 1 / mp.log(10)), ("HALF_PI", mp.pi / 2), ("TWO_THIRDS", mp.mpf(2) / 3):
        split = {dtype: parts(value, bits, bits) for dtype, bits in PRECISION.items()}
        yield f"{name}_PARTS", split, "The nearest float, and the rest."
    with mp.workprec(1400):
        digits = tuple(float(mp.floor(mp.frac(2 / mp.pi * 2 ** (52 * k)) * 2**52) / 2**52) for k in range(23))
        windows = tuple(
            (2.0 ** (25 + k), parts(mp.frac(2 / mp.pi * 2**k) / 2**k, 29, 29, 53)) for k in range(0, 103, 21)
        )
    yield (
        "TWO_OVER_PI_DIGITS",
        digits,
        "The digits of ``2 / pi`` in base ``2**52``, each divided by the base.",
    )
    yield (
        "TWO_OVER_PI_WINDOWS",
        windows,
        "A bound, and ``2 / pi`` without the bits that add only whole turns to a float32 above it.",
    )


def main() -> None:
    lines = ['"""Constants of the math functions. Written by tools/fit_coefficients.py: do not edit."""', ""]
    for name, value, description in constants():
        lines += [f"{name} = {value!r}", f'"""{description}"""', ""]
    lines.append("POLYNOMIALS: dict[tuple[str, str], tuple[float, ...]] = {")
    for name, fit in FITS:
        lines.append(f"    # {fit.formula}, for P on [{fit.low:.4g}, {fit.high:.4g}]")
        for dtype in fit.terms:
            coefficients, error = fit_polynomial(fit, dtype)
            print(f"{name} {dtype}: at most {error:.3f} ULP")
            lines.append(f"    {(name, dtype)!r}: {coefficients!r},")
    lines += ["}", '"""Coefficients, from the constant term up."""', ""]
    OUTPUT.write_text("\n".join(lines))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
