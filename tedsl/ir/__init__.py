"""Expressions, statements, dtypes, index arithmetic, traversal and the printer."""

from tedsl.ir import methods  # noqa: F401
