"""Write quantities with three digits and a unit."""

from __future__ import annotations


def format_seconds(seconds: float) -> str:
    scale, unit = next(
        (each for each in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if seconds >= each[0]), (1e-9, "ns")
    )
    return f"{_digits(seconds / scale)} {unit}"


def format_amount(amount: float, unit: str) -> str:
    """Use decimal prefixes: 1.5e9 of "B/s" is "1.50 GB/s"."""
    power = max((power for power in range(1, 6) if amount >= 1000**power), default=0)
    if not power and float(amount).is_integer():
        return f"{amount:.0f} {unit}"
    return f"{_digits(amount / 1000**power)} {' kMGTP'[power].strip()}{unit}"


def _digits(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
