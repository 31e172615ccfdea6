"""Write users' text, tables and measured quantities for people to read."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape what a terminal would act on, or SQLite would refuse."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    """Like ``printable``, but keep the lines, and turn tabs into spaces."""
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


def columns(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Align ``rows``. ``sides`` has ``<`` or ``>`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (zip(row, sides, widths, strict=True) for row in rows)
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in lines
    )


def format_seconds(seconds: float, micro: str = "µ") -> str:
    """Give three digits and a unit. Text that must be ASCII passes ``micro="u"``."""
    scale, prefix = _scale(seconds, ((1, ""), (1e-3, "m"), (1e-6, micro), (1e-9, "n")))
    return f"{_digits(seconds / scale)} {prefix}s"


def format_amount(amount: float, unit: str) -> str:
    """Use decimal prefixes: 1.5e9 of "B/s" is "1.50 GB/s"."""
    scale, prefix = _scale(amount, ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")))
    if not prefix and float(amount).is_integer():
        return f"{amount:.0f} {unit}"
    return f"{_digits(amount / scale)} {prefix}{unit}"


def _scale(value: float, scales: tuple[tuple[float, str], ...]) -> tuple[float, str]:
    """Return the largest scale that the value reaches once it is rounded, or else the last."""
    return next((each for each in scales if value >= 0.9995 * each[0]), scales[-1])


def _digits(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
