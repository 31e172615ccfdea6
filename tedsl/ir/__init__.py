"""Expressions, statements, dtypes, index arithmetic, traversal and the printer."""

from tedsl.ir import functions, methods  # noqa: F401
