"""The modified Bessel functions of the first kind, times ``exp(-abs(x))``."""

from __future__ import annotations

from tedsl.codegen.math.machine import Machine
from tedsl.ir import fold
from tedsl.ir.expr import Expr

_FAR = 8.0


def i0e(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    near = machine.polynomial("i0", size * size) * fold.call("exp", -size)
    return fold.select(size < _FAR, near, _far(machine, "i0_far", size))


def i1e(machine: Machine, x: Expr) -> Expr:
    size = abs(x)
    near = machine.polynomial("i1", size * size) * fold.call("exp", -size) * size
    return machine.with_sign(fold.select(size < _FAR, near, _far(machine, "i1_far", size)), x)


def _far(machine: Machine, name: str, size: Expr) -> Expr:
    return machine.polynomial(name, 2 * _FAR / size - 1) / fold.call("sqrt", size)
