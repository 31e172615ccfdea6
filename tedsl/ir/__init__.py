"""Expressions, statements, dtypes, index arithmetic, traversal and the printer."""

from tedsl.ir import expr  # noqa: F401  (first, because `expr` and `fold` import each other)
