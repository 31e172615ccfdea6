"""Targets: plain descriptions of the machine that a kernel is scheduled and compiled for."""

from tedsl.target.parse import parse_target
from tedsl.target.value import LINE_BYTES, Target

__all__ = ["LINE_BYTES", "Target", "parse_target"]
