"""Expand math functions into branch-free arithmetic, which works for any number of lanes."""

from __future__ import annotations

import functools
import importlib

from tedsl.codegen.math.machine import Machine
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, working_dtype
from tedsl.ir.expr import Binary, Call, Const, Expr, Has, Select, Var
from tedsl.ir.functions import FUNCTIONS
from tedsl.ir.walk import post_order, rewrite
from tedsl.target import Target

__all__ = ["definition", "expand_call"]


def expand_call(node: Call, target: Target) -> Expr | None:
    """Return ``node`` in terms of what the CPU ``target`` has instructions for, or None if it is one.

    The result depends on the exact order of its operations, integer ones included: do not simplify it.
    """
    features = target.features
    machine = Machine(
        node.dtype,
        has_fma=not features.isdisjoint(("fma", "neon")),
        has_rounding=not features.isdisjoint(("sse4.1", "neon")),
        has_avx512="avx512f" in features,
    )
    return _expanded(node, machine)


def definition(
    expansion: str, machine: Machine, constants: tuple[int, ...], count: int
) -> tuple[list[Var], Expr]:
    """Return ``count`` parameters, and a function's value for them. It may call other functions."""
    module, name = expansion.split(".")
    parameters = [Var(letter, machine.dtype) for letter in "xyz"[:count]]
    formula = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return parameters, formula(machine, *constants, *parameters)


def _expanded(node: Expr, machine: Machine) -> Expr | None:
    if not isinstance(node, Call) or node.dtype not in FLOATS or node.function not in FUNCTIONS:
        return None
    function, machine = FUNCTIONS[node.function], machine._replace(dtype=working_dtype(node.dtype))
    if (
        function.expansion is None
        or (node.function == "fma" and machine.has_fma)
        or (node.function in fold.ROUNDING_FUNCTIONS and machine.has_rounding)
    ):
        return None
    constants, arguments = node.arguments[: function.constants], node.arguments[function.constants :]
    expansion = _variant(node) or function.expansion
    parameters, steps = _template(expansion, machine, tuple(map(int, constants)), len(arguments))
    values: dict[Expr, Expr] = {
        parameter: fold.cast(argument, machine.dtype)
        for parameter, argument in zip(parameters, arguments, strict=True)
    }
    for step in steps:
        values[step] = _rebuilt(step, [values.get(operand, operand) for operand in step.operands])
    return fold.cast(values[steps[-1]], node.dtype)


def _variant(node: Call) -> str | None:
    """Return a cheaper expansion, if the form of the argument allows one."""
    match node:
        case Call("exp", (Call("negate", (Call("abs"),)),)):
            return "exponential.exp_of_negative"
        case Call("exp", (Select(Binary("<", Const(0), a), Call("negate", (b,)), c),)) if a is b is c:
            return "exponential.exp_of_negative"
    return None


@functools.cache
def _template(
    expansion: str, machine: Machine, constants: tuple[int, ...], count: int
) -> tuple[list[Var], list[Expr]]:
    """Return the parameters of a function, and the nodes that depend on them, operands first."""
    parameters, result = definition(expansion, machine, constants, count)
    result = rewrite(result, lambda node: _expanded(node, machine), lambda node: node.has & Has.CALL)
    return parameters, post_order([result], lambda node: node.free and node.operands)


def _rebuilt(node: Expr, operands: list[Expr]) -> Expr:
    """Like ``with_operands``, but several times quicker, since nothing is checked or folded."""
    match node:
        case Binary(operator):
            return Binary(operator, *operands)
        case Call(function):
            return Call(function, tuple(operands))
        case Select():
            return Select(*operands)
    return type(node)(node.dtype, *operands)  # type: ignore[call-arg]
