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


def mapped_fit(
    formula: str, function: Callable, centre: float, low: float, high: float, terms: dict[str, int]
) -> Fit:
    """Fit ``function(x)`` in ``u = (x - centre) / (x + centre)``, which moves a singularity at 0 far away."""

    def of_u(u: mp.mpf) -> mp.mpf:
        return function(centre * (1 + u) / (1 - u))

    ends = (1 - 2 * centre / (end + centre) for end in (low, high))
    return Fit(
        f"{formula}, u = (x - {centre}) / (x + {centre})", of_u, lambda u: 1 / abs(of_u(u)), *ends, terms
    )


def stirling_fit(formula: str, rest: Callable, power: int, terms: dict[str, int]) -> Fit:
    """Fit ``rest(x) = P(1 / x**2) / x**power`` from 4 on, where the whole function is above 1."""
    return Fit(
        formula,
        lambda z: rest(1 / mp.sqrt(z)) / mp.sqrt(z) ** power,
        lambda z: mp.sqrt(z) ** power,
        0,
        1 / 16,
        terms,
    )


def scaled_bessel_fits(order: int) -> list[tuple[str, Fit]]:
    def near(z: mp.mpf) -> mp.mpf:
        return mp.besseli(order, mp.sqrt(z)) / mp.sqrt(z) ** order

    def far(u: mp.mpf) -> mp.mpf:
        x = 16 / (u + 1)
        return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)

    name = f"i{order}"
    return [
        (name, Fit(f"{name}(x) = x**{order} P(x**2)", near, lambda z: 1 / near(z), 0, 64, both(10, 15))),
        (
            f"{name}_far",
            Fit(f"{name}e(x) = P(16 / x - 1) / sqrt(x)", far, lambda u: 1 / far(u), -1, 1, both(6, 23)),
        ),
    ]


def erfinv_slope(w: mp.mpf) -> mp.mpf:
    """Return ``erfinv(y) / y``, where ``w = -log(1 - y**2)``."""
    with mp.workprec(200):
        y = mp.sqrt(-mp.expm1(-w))
        return mp.erfinv(y) / y


def erfinv_tail_fit(bound: float, terms: dict[str, int]) -> Fit:
    formula = "erfinv(y) = y x P(u), x = sqrt(w)"
    return mapped_fit(formula, lambda x: erfinv_slope(x * x) / x, 3.5, 2.449, bound, terms)


def both(single: Fit, double: Fit) -> dict[str, Fit]:
    return {"float32": single, "float64": double}


QUARTER_PI = 0.787
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)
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
    ("sin_pi", odd_fit("sin(pi x) / pi = x + x**3 P(x**2)", lambda x: mp.sinpi(x) / mp.pi, 0.5, both(4, 8))),
    ("tan", odd_fit("tan(x) = x + x**3 P(x**2)", mp.tan, QUARTER_PI, both(7, 14))),
    ("asin", odd_fit("asin(x) = x + x**3 P(x**2)", mp.asin, 0.5, both(5, 12))),
    ("atan", odd_fit("atan(x) = x + x**3 P(x**2)", mp.atan, 1, both(8, 20))),
    (
        "erfcx",
        mapped_fit(
            "erfcx(x) = P(u) / (x + 0.5)",
            lambda x: mp.erfc(x) * mp.exp(x * x) * (x + 0.5),
            3,
            0,
            mp.inf,
            both(12, 25),
        ),
    ),
    (
        "erfinv",
        Fit(
            "erfinv(y) = y P(w - 3), w = -log(1 - y**2)",
            lambda v: erfinv_slope(v + 3),
            lambda v: 1 / erfinv_slope(v + 3),
            -3,
            3,
            both(11, 24),
        ),
    ),
    ("erfinv_tail", erfinv_tail_fit(4, {"float32": 8})),
    ("erfinv_tail", erfinv_tail_fit(6.01, {"float64": 25})),
    (
        "lgamma",
        mapped_fit(
            "lgamma(x) = (x - 1) (x - 2) P(u)",
            lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)),
            1.5,
            0.5,
            4,
            both(12, 27),
        ),
    ),
    (
        "stirling",
        stirling_fit(
            "lgamma(x) = (x - 0.5) log(x) - x + log(2 pi) / 2 + P(1 / x**2) / x",
            lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
            1,
            both(3, 8),
        ),
    ),
    (
        "digamma",
        mapped_fit(
            "digamma(y) = (y - root) P(u) / y, x = y + 1",
            lambda x: mp.digamma(x - 1) * (x - 1) / (x - 1 - DIGAMMA_ROOT),
            2.25,
            1,
            5,
            both(11, 24),
        ),
    ),
    (
        "digamma_far",
        stirling_fit(
            "digamma(x) = log(x) - 0.5 / x + P(1 / x**2) / x**2",
            lambda x: mp.digamma(x) - mp.log(x) + 0.5 / x,
            2,
            both(3, 8),
        ),
    ),
    *scaled_bessel_fits(0),
    *scaled_bessel_fits(1),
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
    named = {
        "LOG10_E": 1 / mp.log(10),
        "HALF_PI": mp.pi / 2,
        "TWO_THIRDS": mp.mpf(2) / 3,
        "DIGAMMA_ROOT": DIGAMMA_ROOT,
    }
    for name, value in named.items():
        split = {dtype: parts(value, bits, bits) for dtype, bits in PRECISION.items()}
        yield f"{name}_PARTS", split, "The nearest float, and the rest."
    yield "EVEN_BERNOULLI", tuple(float(mp.bernoulli(2 * j)) for j in range(1, 11)), "``B(2), B(4), ...``"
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
        lines.append(f"    # {fit.formula}, for P on [{float(fit.low):.4g}, {float(fit.high):.4g}]")
        for dtype in fit.terms:
            coefficients, error = fit_polynomial(fit, dtype)
            print(f"{name} {dtype}: at most {error:.3f} ULP")
            lines.append(f"    {(name, dtype)!r}: {coefficients!r},")
    lines += ["}", '"""Coefficients, from the constant term up."""', ""]
    OUTPUT.write_text("\n".join(lines))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
