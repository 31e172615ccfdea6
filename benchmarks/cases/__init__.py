"""The groups of cases that ``benchmarks.formulas`` times."""
