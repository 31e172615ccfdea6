"""Fit vectorised loops to vectors."""

from __future__ import annotations

from dataclasses import replace

from tedsl.codegen.passes.vector_width import lane_count
from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Var
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, For, Function, If, LoopKind, Stmt, map_expressions, map_statements
from tedsl.ir.walk import substitute_all
from tedsl.target import Target


def strip_mine(function: Function, target: Target) -> Function:
    """Give every vectorised loop a power of two as its extent, with a serial loop around a long one.

    It leaves a guard for the lanes past the end, which partitioning moves out of the hot loop.
    """

    def fit(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or loop.kind is not LoopKind.VECTOR:
            return None
        lanes = fold.index(lane_count(loop.end, target))
        if lanes is loop.end:
            return None
        strips = simplify(fold.ceil_divide(loop.end, lanes))
        strip, lane = Var(f"{loop.variable.name}.strip"), Var(f"{loop.variable.name}.lane")
        position = lane if strips is ONE else strip * lanes + lane
        body = map_expressions(loop.body, lambda roots: substitute_all(roots, {loop.variable: position}))
        vector = replace(loop, variable=lane, end=lanes, body=(If(position < loop.end, body),))
        return (vector if strips is ONE else For(strip, ZERO, strips, (vector,), origin=loop.origin),)

    return function.with_body(map_statements(function.body, fit))
