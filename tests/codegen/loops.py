"""Write small programs in the loop IR, and compare them before and after a pass."""

import textwrap

import tedsl as te
from tedsl.ir.expr import TRUE, ZERO, Load, Site, Var
from tedsl.ir.fold import as_expr, index
from tedsl.ir.stmt import Buffer, For, Function, If, LoopKind, Report, Store
from tedsl.target import parse_target

HASWELL = parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
n, i, j, k = te.var("n"), Var("i"), Var("j"), Var("k")
X, Y, T = Buffer("x", "float32", (n,)), Buffer("y", "float32", (n,)), Buffer("t", "int64", (n,))


def at(buffer, *indices):
    return Load(buffer, tuple(map(index, indices)), TRUE)


def put(position, value=1.0):
    return Store(Y, (position,), as_expr(value))


def loop(variable, end, *body, kind=LoopKind.SERIAL):
    return For(variable, ZERO, index(end), body, kind)


def vector(variable, end, *body):
    return loop(variable, end, *body, kind=LoopKind.VECTOR)


def when(condition, *body):
    return If(condition, body)


def program(*body):
    return Function("f", (X, T, Y), frozenset([Y]), body)


def check(change, function, before, after, target=HASWELL):
    for each, expected in (function, before), (change(function, target), after):
        assert textwrap.dedent(str(each).partition("\n")[2]) == textwrap.dedent(expected).strip()


def bad_label(position):
    return Report(at(T, position) < 0, Site("x", 0, "t", None), at(T, position), n, ())
