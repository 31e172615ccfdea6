"""A differential fuzzer: random programs under random schedules, against the NumPy evaluator."""
