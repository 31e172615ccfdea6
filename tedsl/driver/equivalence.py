"""Whether a trace with size variables, given values for them, is a trace that was made with those values.

The two are folded differently as they are built, so both are brought to one form: shared axes,
simplified indices, constants worked out, and a summary for each gradient. ``False`` means only "not shown".
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tedsl.autodiff.controls import CustomOp, Redirect
from tedsl.autodiff.trees import leaves
from tedsl.driver.backward import TracedBackward, with_gradient_sources
from tedsl.driver.tracing import Graph, Trace
from tedsl.ir import fold
from tedsl.ir.expr import TRUE, Axis, Call, Checked, Const, Expr, Range, Read, Reducer, Var
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify, simplify_all
from tedsl.ir.walk import combine, rewrite, rewrite_all, substitute
from tedsl.lang.accesses import size_conditions
from tedsl.lang.compute import define
from tedsl.lang.evaluate import evaluate
from tedsl.lang.graph import topological_order
from tedsl.lang.tensor import (
    ComputeOp,
    Extent,
    ExternOp,
    LoopOp,
    Operation,
    PlaceholderOp,
    ScanOp,
    ScatterOp,
    SortOp,
    Tensor,
)


def specialises_to(general: Trace, sizes: Mapping[Var, int], exact: Trace) -> bool:
    # By their text, so that NaN is itself and 1 is not True.
    if general.answer.structure != exact.answer.structure or ascii(general.answer) != ascii(exact.answer):
        return False
    values = {variable: fold.index(size) for variable, size in sizes.items()}
    ops = topological_order((each.op for each in general.graph.outputs), with_gradient_sources)
    needed = (each.condition for own in size_conditions(ops).values() for each in own)
    if any(simplify(substitute(each, values)) is not TRUE for each in needed):
        return False
    shared: dict[Hashable, Any] = {}
    ours = _Normaliser(shared, sizes).outputs(general.graph)
    theirs = _Normaliser(shared, {}).outputs(exact.graph)
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


class _Normaliser:
    """Gives each tensor a stand-in. Those with one definition get the same one, through ``shared``."""

    def __init__(self, shared: dict[Hashable, Any], sizes: Mapping[Var, int]) -> None:
        self.shared = shared
        self.values: dict[Any, Expr] = {variable: fold.index(size) for variable, size in sizes.items()}
        self.stand_ins: dict[Any, Tensor] = {}
        self.summarises = True
        self.placeholders = 0

    def outputs(self, traced: Graph) -> list[Tensor]:
        for position, each in enumerate(traced.inputs):
            if isinstance(each, Var) and each not in self.values:
                self.values[each] = self.variable("argument", position, each)
        roots = [each.op for each in (*traced.inputs, *traced.outputs) if isinstance(each, Tensor)]
        order = topological_order(roots, self.sources)
        if any(isinstance(op, CustomOp) for op in order):
            # A custom gradient is the user's code, which a summary would hide.
            self.summarises = False
            order = topological_order(roots, self.sources)
        for op in order:
            shape = tuple(int(self.size(extent)) for extent in op.shape)
            stand_in = PlaceholderOp(name=op.name, shape=shape, dtypes=op.dtypes)
            stand_in = self.shared.setdefault((shape, op.dtypes, self.definition(op)), stand_in)
            self.stand_ins.update(zip(op.outputs, stand_in.outputs, strict=True))
        return [
            self.stand_ins[each]
            for each in (*traced.inputs, *traced.outputs, *traced.donated)
            if isinstance(each, Tensor)
        ]

    def sources(self, op: Operation) -> list[Tensor]:
        given = op.summary[1] if op.summary and self.summarises else with_gradient_sources(op)
        return [each for each in given if isinstance(each, Tensor)]

    def definition(self, op: Operation) -> tuple[Any, ...]:
        if op.summary and self.summarises:
            function, operands = op.summary
            return function, *map(self.operand, operands)
        if isinstance(op, ScanOp):
            return "scan", op.dimension, *map(self.operand, (*op.state, *op.init, *op.update))
        if isinstance(op, ScatterOp):
            return "scatter", op.operator, self.operand(op.base), self.formulas(op, op.expressions)
        if isinstance(op, ExternOp):
            shapes = tuple(tuple(int(self.size(extent)) for extent in each) for each in op.shapes)
            return (
                "extern",
                op.outline,
                shapes,
                *map(self.operand, op.operands),
                *map(self.operand, op.expressions),
            )
        if isinstance(op, SortOp):
            return "sort", op.descending, self.operand(op.keys)
        if isinstance(op, ComputeOp) and op.reduction is not None:
            return "reduce", self.reducer(op.reduction.reducer), self.formulas(op, op.reduction.operands)
        if isinstance(op, ComputeOp):
            return "map", type(op.gradient_rule), self.operand(_redirect(op)), self.formulas(op, op.body)
        if isinstance(op, CustomOp):
            traced = op.backward if isinstance(op.backward, TracedBackward) else TracedBackward((), None)
            parts = leaves((op.arguments, op.captured, traced.adjoints, traced.returned))
            return (
                "custom",
                traced.error,
                *(self.operand(x) if isinstance(x, Tensor | Expr) else None for x in parts),
            )
        if not isinstance(op, PlaceholderOp):
            return "unknown", op
        self.placeholders += 1
        return "placeholder", self.placeholders

    def operand(self, value: Tensor | Expr | None) -> Hashable:
        if isinstance(value, Expr):
            return rewrite(value, self.node, None, dict(self.values))
        return self.stand_ins.get(value)

    def size(self, extent: Extent) -> Expr:
        return simplify(substitute(fold.index(extent), self.values))

    def variable(self, role: str, position: int, like: Var) -> Var:
        fresh = Var(like.name, like.dtype, like.role)
        variable: Var = self.shared.setdefault((role, position, like.dtype), fresh)
        return variable

    def formulas(self, op: LoopOp, roots: Sequence[Expr]) -> Hashable:
        axes: dict[Any, Any] = {}
        for position, axis in enumerate((*op.axis, *op.reduce_axis)):
            dom = Range(*map(self.size, axis.dom))
            axes[axis] = self.shared.setdefault(("axis", position, *map(int, dom)), Axis(axis.name, dom))
        own = tuple(axes.values())
        return own, simplify_all(rewrite_all(roots, self.node, None, self.values | axes), Facts().over(own))

    def reducer(self, reducer: Reducer) -> Hashable:
        left = [self.variable("left", *each) for each in enumerate(reducer.left)]
        right = [self.variable("right", *each) for each in enumerate(reducer.right)]
        return tuple(map(self.operand, (*combine(reducer, left, right), *reducer.identities)))

    def node(self, node: Expr) -> Expr | None:
        match node:
            case Read(tensor, indices):
                return Read(self.stand_ins.get(tensor, tensor), indices)
            case Checked(index):
                return index  # What a known size proves, an unknown one may have to check.
            case Call(_, arguments) if all(isinstance(each, Const) for each in arguments):
                return fold.const(evaluate(define((), (node,), "constant").output(0)), node.dtype)
            case Call("pow", (base, exponent)):
                return base**exponent
        return None


def _redirect(op: Operation) -> Tensor | None:
    rule = op.gradient_rule if isinstance(op, ComputeOp) else None
    return rule.target if isinstance(rule, Redirect) else None
