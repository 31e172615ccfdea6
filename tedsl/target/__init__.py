"""Targets: plain descriptions of the machine that a kernel is scheduled and compiled for."""

from tedsl.target.parse import parse_target
from tedsl.target.value import Target

__all__ = ["Target", "parse_target"]
