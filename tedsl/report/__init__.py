"""See what the compiler made of a function or a schedule: as text, in a notebook, or on one page."""

from tedsl.report.inspection import Inspection, inspect
from tedsl.report.roofline import Measurement

__all__ = ["Inspection", "Measurement", "inspect"]
