"""Expressions, statements, dtypes, index arithmetic, traversal and the printer."""
