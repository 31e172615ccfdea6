"""Check indices before an input is overwritten."""

from __future__ import annotations

from dataclasses import replace

from tedsl.ir.stmt import Body, Buffer, For, Function, If, LoopKind, Report, Stmt, expressions
from tedsl.ir.walk import loads
from tedsl.target import Target


def check_first(function: Function, target: Target) -> Function:
    """Run the checks that need only inputs ahead of everything, and stop at the first failure.

    Only a CPU kernel that writes over an input does this: a bad label must not cost the caller the logits.
    """
    if not function.overwrites or target.kind != "llvm":
        return function
    inputs = {
        each for each in function.parameters if isinstance(each, Buffer) and each not in function.outputs
    }

    def on_inputs(statement: Stmt) -> bool:
        return all(load.buffer in inputs for load in loads(expressions(statement)))

    def checks(body: Body) -> Body:
        kept: list[Stmt] = []
        for statement in body:
            match statement:
                case Report() if on_inputs(statement):
                    kept.append(replace(statement, stops=True))
                case For() if inner := checks(statement.body):
                    kind = LoopKind.VECTOR if statement.kind is LoopKind.VECTOR else LoopKind.SERIAL
                    kept.append(replace(statement, body=inner, kind=kind))
                case If() if on_inputs(statement) and (inner := checks(statement.body)):
                    kept.append(If(statement.condition, inner))
        return tuple(kept)

    return function.with_body(checks(function.body) + function.body)
