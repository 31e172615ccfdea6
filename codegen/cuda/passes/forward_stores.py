"""Spare threads from reading back what they have just computed."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import replace

from tedsl.codegen.cuda.launches import map_kernels
from tedsl.codegen.cuda.passes.single_writer import tested_tags
from tedsl.ir.expr import TRUE, Expr, Has, Load
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    If,
    Stmt,
    Store,
    expressions,
    guarded,
    map_expressions,
    statements,
)
from tedsl.ir.walk import loads, rewrite_all
from tedsl.target import Target


def forward_stores(function: Function, target: Target) -> Function:
    """Keep a register copy of a stored value that the same iteration goes on to read.

    A row's total that is also an output then costs its readers neither a barrier nor a trip to memory.
    Runs before ``choose_writers``, while every thread still computes the value.
    """

    overwriting = {buffer for pair in function.overwrites for buffer in pair}

    def change(kernel: For) -> Body:
        stores = [each for each in statements(kernel.body) if isinstance(each, Store)]
        counts = collections.Counter(each.buffer for each in stores)
        final = {
            each
            for each in stores
            if counts[each.buffer] == 1 and each.buffer.scope == "global" and not each.operator
        }
        return _visit(kernel.body, {each.buffer for each in final}, overwriting)

    return map_kernels(function, change)


def _visit(body: Body, final: Collection[Buffer], overwriting: Collection[Buffer]) -> Body:
    result: list[Stmt] = []
    while body:
        statement, body = body[0], body[1:]
        if isinstance(statement, For):
            result.append(replace(statement, body=_visit(statement.body, final, overwriting)))
            continue
        inner = list(statements((statement,)))
        stores = [each for each in inner if isinstance(each, Store) and each.buffer in final]
        is_straight = not any(isinstance(each, For) or getattr(each, "otherwise", ()) for each in inner)
        # To make its copy, a thread might read an input that the writer has already replaced.
        replaces = any(isinstance(each, Store) and each.buffer in overwriting for each in inner)
        if not stores or not is_straight or replaces:
            result.append(statement)
            continue
        later = loads(value for each in statements(body) for value in expressions(each))
        copies = {
            store.buffer: (store, Buffer(f"{store.buffer.name}.copy", store.buffer.dtype, (), "local"))
            for store in stores
            if any(_reads_back(load, store) for load in later)
        }
        result += [Allocate(copy, store.origin) for store, copy in copies.values()]
        result += _with_copies((statement,), copies, TRUE) if copies else (statement,)
        body = _redirected(body, copies) if copies else body
    return tuple(result)


def _reads_back(load: Load, store: Store) -> bool:
    return load.buffer is store.buffer and all(
        a is b for a, b in zip(load.indices, store.indices, strict=True)
    )


def _with_copies(body: Sequence[Stmt], copies: dict[Buffer, tuple[Store, Buffer]], writer: Expr) -> Body:
    """Let every thread make the copy, and only the ``writer`` the stores."""
    result: list[Stmt] = []
    for statement in body:
        match statement:
            case If(condition, inner) if tested_tags(condition):
                result += _with_copies(inner, copies, writer & condition)
            case If(condition, inner):
                result.append(If(condition, _with_copies(inner, copies, writer)))
            case Store(buffer, _, value) if buffer in copies:
                copy = copies[buffer][1]
                result.append(Store(copy, (), value, origin=statement.origin))
                result += guarded(writer, (replace(statement, value=Load(copy, (), TRUE)),))
            case Store():
                result += guarded(writer, (statement,))
            case _:
                result.append(statement)
    return tuple(result)


def _redirected(body: Body, copies: dict[Buffer, tuple[Store, Buffer]]) -> Body:
    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.buffer in copies and _reads_back(node, copies[node.buffer][0]):
            return Load(copies[node.buffer][1], (), node.mask)
        return None

    return map_expressions(body, lambda roots: rewrite_all(roots, rule, lambda node: node.has & Has.READ))
