"""Check, at each call of a jitted function, the options that are made of its run-time scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tedsl.driver.tracing import Options
from tedsl.ir.expr import Var
from tedsl.lang.compute import define
from tedsl.runtime.cpu.plans import Guard, limited


def check_options(options: Options, inputs: Sequence[Any]) -> None:
    """Raise what the function would have raised for constants."""
    scalars = _scalars(options, inputs)
    for option, limit in options.limits:
        if option in scalars:
            limit.check(scalars[option])
        else:
            from tedsl.lang.evaluate import evaluate

            limit.check(evaluate(define((), (option,), limit.name).output(0), scalars))


def limited_guards(options: Options, guards: Sequence[Guard], inputs: Sequence[Any]) -> list[Guard]:
    """Narrow the guards of a call that passed, so that they leave to Python any call that might not."""
    scalars, narrowed = _scalars(options, inputs), list(guards)
    for option, limit in options.limits:
        if isinstance(option, Var) and not limit.only_ends:
            least = math.nextafter(limit.low, math.inf) if limit.above else limit.low
            ranges = {option: (least, limit.high)}
        else:
            ranges = {each: (scalars[each], scalars[each]) for each in option.free}
        for scalar, ends in ranges.items():
            narrowed[options.scalars[scalar]] = limited(narrowed[options.scalars[scalar]], *ends)
    return narrowed


def _scalars(options: Options, inputs: Sequence[Any]) -> dict[Any, float]:
    return {scalar: float(inputs[position]) for scalar, position in options.scalars.items()}
