"""The reverse sweep: visit the operations from the outputs back, and hand each one's adjoint on."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from tedsl.autodiff.controls import CustomOp, LogOfTotal, Redirect, gradient_sources
from tedsl.autodiff.custom import Backward, custom_adjoints
from tedsl.autodiff.recurrences import as_recurrence, scan_adjoints
from tedsl.autodiff.scalar import leaf_adjoints
from tedsl.autodiff.shifts import cancelling_shifts
from tedsl.autodiff.stages import Frame, share_long_chains
from tedsl.autodiff.terms import Term, add_terms, all_in_turn, pins
from tedsl.autodiff.transpose import Transposer
from tedsl.errors import DTypeError, Location, located
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, INDEX
from tedsl.ir.expr import ONE, Axis, Call, Expr, Read, Reduce, Var
from tedsl.ir.walk import post_order, rewrite_all
from tedsl.lang import reducers
from tedsl.lang.compute import spatial_axes
from tedsl.lang.graph import topological_order
from tedsl.lang.scatter import scatter_add
from tedsl.lang.tensor import ComputeOp, ExternOp, Operation, ScanOp, ScatterOp, SizeCondition, Tensor

Variable: TypeAlias = Tensor | Expr
"""What has an adjoint: a tensor, or a run-time scalar."""
Flow: TypeAlias = Iterator[tuple[Variable, Term]]


class Sweep:
    """One pass of reverse mode. Every term of a variable is written in the axes of its frame."""

    def __init__(self, inputs: Collection[Variable], location: Location | None) -> None:
        self.inputs = dict.fromkeys(inputs)
        self.scalars = dict.fromkeys(each for each in inputs if isinstance(each, Expr))
        self.location = location
        self.active: set[Variable] = set(inputs)
        self.may_scatter = True
        self.conditions: list[SizeCondition] = []
        """The conditions on sizes of the operations passed, which the gradient has to keep."""
        self.backwards: dict[int, Backward] = {}
        """The backward function of each call of a custom gradient, once it has been traced."""
        self.copies: Mapping[Operation, Operation] = {}
        """What has replaced the operations that those may read."""
        self._boundary: Collection[Tensor] = ()
        self._frames: dict[Variable, Frame] = {}

    def frame(self, variable: Variable) -> Frame:
        if variable not in self._frames:
            if isinstance(variable, Expr):
                name = "_".join(sorted(each.name for each in variable.free))
                self._frames[variable] = Frame((), f"d_{name}", self.location)
            else:
                op = variable.op
                like = op.results[variable.value_index] if isinstance(op, CustomOp) else variable
                axes = op.axis if isinstance(op, ComputeOp) else spatial_axes(like.shape)
                self._frames[variable] = Frame(axes, f"d_{variable.name}", op.location or self.location)
        return self._frames[variable]

    def inner(self, inputs: Collection[Variable], boundary: Collection[Tensor]) -> Sweep:
        """Return a sweep through a part of the graph. It stops at ``boundary``, which holds its inputs."""
        sweep = Sweep(inputs, self.location)
        sweep._boundary, sweep._frames = set(boundary), self._frames
        sweep.backwards, sweep.copies, sweep.may_scatter = self.backwards, self.copies, self.may_scatter
        return sweep

    def run_within(
        self,
        seeds: Mapping[Tensor, Sequence[Term]],
        sources: Sequence[Tensor],
        constants: Sequence[Tensor] = (),
    ) -> Flow:
        """Hand ``seeds`` on through stages that stand in for an operation which reads ``sources``."""
        inputs: list[Variable] = [*(tensor for tensor in sources if tensor in self.active), *self.scalars]
        for variable, terms in self.inner(inputs, [*sources, *constants]).run(seeds).items():
            yield from ((variable, term) for term in terms)

    def run(self, seeds: Mapping[Tensor, Sequence[Term]]) -> dict[Variable, list[Term]]:
        """Return the settled terms of each input that has any."""
        order = self._active_operations(seeds)
        self.active -= cancelling_shifts(order, seeds)
        pending: dict[Variable, list[Term]] = {tensor: list(terms) for tensor, terms in seeds.items()}
        found: dict[Variable, list[Term]] = {}
        for op in reversed(order):
            heads = {
                tensor: self.frame(tensor).settle(pending.pop(tensor))
                for tensor in op.outputs
                if tensor in pending and tensor in self.active
            }
            found.update((tensor, terms) for tensor, terms in heads.items() if tensor in self.inputs)
            if heads:
                self.conditions += op.conditions
                for variable, term in self._flow(op, heads):
                    if not term.is_absent:
                        pending.setdefault(variable, []).append(term)
        for variable in self.inputs:
            if variable in pending:
                found[variable] = self.frame(variable).settle(pending[variable])
        return found

    def _active_operations(self, outputs: Collection[Tensor]) -> list[Operation]:
        def sources(op: Operation) -> list[Tensor]:
            return [each for each in gradient_sources(op) if each not in self._boundary]

        order = []
        for op in topological_order((tensor.op for tensor in outputs), sources):
            if not self.active.isdisjoint(gradient_sources(op)) or self._uses_scalars(op):
                self.active.update(tensor for tensor in op.outputs if tensor.dtype in FLOATS)
                order.append(op)
        return order

    def _uses_scalars(self, op: Operation) -> bool:
        if not self.scalars or isinstance(getattr(op, "gradient_rule", None), Redirect):
            return False
        return not self.scalars.keys().isdisjoint(post_order(op.expressions))

    def _is_leaf(self, node: Expr) -> bool:
        return node.tensor in self.active if isinstance(node, Read) else node in self.scalars

    def merged(self, heads: Mapping[Tensor, Sequence[Term]]) -> dict[Tensor, Term]:
        return {tensor: self.frame(tensor).merge(terms) for tensor, terms in heads.items()}

    def moved(self, term: Term, source: Tensor, target: Tensor) -> Term:
        """Rewrite a term of ``source`` for ``target``, which has the same shape."""
        return term.substituted(dict(zip(self.frame(source).axes, self.frame(target).axes, strict=True)))

    def _flow(self, op: Operation, heads: dict[Tensor, list[Term]]) -> Flow:
        match op:
            case ComputeOp(gradient_rule=Redirect(Tensor() as target)):
                yield from ((target, self.moved(term, op.output(0), target)) for term in heads[op.output(0)])
            case ComputeOp(reduction=None):
                yield from self._through_map(op, heads)
            case ComputeOp(reduction=Reduce() as reduction):
                yield from self._through_reduction(op, reduction, heads)
            case ScatterOp():
                yield from self._through_scatter(op, self.merged(heads)[op.output(0)])
            case ScanOp():
                yield from scan_adjoints(self, op, self.merged(heads))
            case ExternOp() if not self.active.isdisjoint(op.operands) or self._uses_scalars(op):
                message = f"{op.name!r} calls outside code, and so has no gradient"
                fix = "give it one with te.custom_gradient, or pass its inputs through te.stop_gradient"
                raise DTypeError(located(f"{message}; {fix}", op.location))
            case CustomOp():
                yield from custom_adjoints(self, op, self.merged(heads))

    def carry(self, leaves: Mapping[Expr, Term], transposer: Transposer) -> Flow:
        """Hand the adjoints of the elements that a loop reads to their tensors."""
        for leaf, term in share_long_chains(leaves, transposer.loop, self.location).items():
            variable, indices = (leaf.tensor, leaf.indices) if isinstance(leaf, Read) else (leaf, ())
            yield variable, transposer.carry(term, indices, self.frame(variable))

    def through(self, seeds: Sequence[tuple[Expr, Term]], loop: Sequence[Axis]) -> Flow:
        leaves = leaf_adjoints(seeds, self._is_leaf, {})
        return self.carry(leaves, Transposer(loop, self.may_scatter))

    def _through_map(self, op: ComputeOp, heads: dict[Tensor, list[Term]]) -> Flow:
        stored = {value: Read(tensor, op.axis) for value, tensor in zip(op.body, op.outputs, strict=True)}
        body = rewrite_all(op.body, _one_for_zero) if op.gradient_rule is LogOfTotal else op.body
        transposer = Transposer(op.axis, self.may_scatter)

        def adjoints(terms: Mapping[Tensor, Term]) -> dict[Expr, Term]:
            seeds = [(body[tensor.value_index], term) for tensor, term in terms.items()]
            return leaf_adjoints(seeds, self._is_leaf, stored)

        apart: set[Expr] = set()
        tensor, terms = next(iter(heads.items()))
        if len(heads) == 1 and len(terms) > 1:
            slopes = adjoints({tensor: Term(Var("g", tensor.dtype))})
            apart = {leaf for leaf, slope in slopes.items() if _is_cheaper_apart(op, leaf, slope, terms)}
            for term in terms if apart else ():
                leaves = adjoints({tensor: term})
                yield from self.carry({leaf: leaves[leaf] for leaf in leaves if leaf in apart}, transposer)
            if len(apart) == len(slopes):
                return
        leaves = adjoints(self.merged(heads))
        yield from self.carry({leaf: leaves[leaf] for leaf in leaves if leaf not in apart}, transposer)

    def _through_reduction(self, op: ComputeOp, reduction: Reduce, heads: dict[Tensor, list[Term]]) -> Flow:
        operator = reduction.reducer.operator
        if operator not in ("+", "max", "min"):
            twins = as_recurrence(op)
            seeds = {
                twins[tensor.value_index]: [
                    self.moved(term, tensor, twins[tensor.value_index]) for term in terms
                ]
                for tensor, terms in heads.items()
            }
            yield from self.run_within(seeds, op.input_tensors)
            return
        output, (value,) = op.output(0), reduction.values
        head = self.merged(heads)[output].under(reduction.where)
        if operator != "+":
            # Ties share equally, and a NaN result makes the whole gradient NaN.
            best, frame = Read(output, op.axis), self.frame(output)
            tied = all_in_turn((reduction.where, value == best))
            count = frame.reduce(reducers.sum.typed((INDEX,)), ONE, reduction.axes, tied, "_ties")
            ties = fold.select(best == best, fold.cast(count, value.dtype), fold.const("nan", value.dtype))
            head = head.hardened().under(~(value < best) if operator == "max" else ~(best < value))
            head = head.with_value(head.value / ties)
        yield from self.through([(value, head)], (*op.axis, *reduction.axes))

    def _through_scatter(self, op: ScatterOp, head: Term) -> Flow:
        at = head.substituted(dict(zip(self.frame(op.output(0)).axes, op.indices, strict=True)))
        gathered = Term(at.value, (), at.support).under(op.where, *at.guards)
        if op.operator != "+":
            gathered = _shared_among_ties(op, gathered)
        yield from self.through([(op.value, gathered)], (*op.axis, *op.reduce_axis))

    def dense(self, variable: Variable, terms: Sequence[Term]) -> Expr:
        return add_terms(terms).dense() if terms else fold.const(0, variable.dtype)


def _one_for_zero(node: Expr) -> Expr | None:
    """An addition, unlike a choice, puts no guard on every element of the gradient."""
    match node:
        case Call("log", (total,)):
            return fold.call("log", total + fold.cast(total == 0, total.dtype))
    return None


def _shared_among_ties(op: ScatterOp, head: Term) -> Term:
    """As for a reduction: ties share equally, and a NaN result makes its whole gradient NaN."""
    best, loop = Read(op.output(0), op.indices), (*op.axis, *op.reduce_axis)
    tied = all_in_turn((op.where, op.value == best))
    count = scatter_add(op.shape, loop, op.indices, ONE, tied, f"{op.name}_ties", op.location)
    ties = fold.select(best == best, fold.cast(Read(count, op.indices), best.dtype), math.nan)
    head = head.hardened().under(~(op.value < best) if op.operator == "max" else ~(best < op.value))
    return head.with_value(head.value / ties)


def _is_cheaper_apart(op: ComputeOp, leaf: Expr, slope: Term, terms: Sequence[Term]) -> bool:
    """Whether to pass ``terms`` to ``leaf`` one by one: only if that adds no work for each element."""
    axes = frozenset(axis for axis in op.axis if axis.extent is not ONE)
    if summed := axes - leaf.free:
        return all(summed.difference(pins(term.guards)).isdisjoint(term.free | slope.free) for term in terms)
    return leaf.dtype == op.dtypes[0] and (not axes <= slope.free or all(pins(term.guards) for term in terms))
