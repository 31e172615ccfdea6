"""The rewrite "log_sum_exp": make naive sums of exponentials, and their gradients, stable.

Stored traces name it, so it must keep giving the stages that it gives. Templates apply "stabilise".

Beside each value goes its form as a sum of products (see ``products``). A value is computed from
its form only where that removes a hazard: at a logarithm, or where an unshifted sum or a division
by an exponential cancels. Every other value is computed as it was written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tedsl.autodiff.stages import Frame, is_total
from tedsl.autodiff.terms import Term, all_in_turn
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Binary,
    Call,
    Cast,
    Checked,
    Const,
    Expr,
    Read,
    Reduce,
    Select,
)
from tedsl.ir.walk import post_order, substitute_all, with_operands
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.maxima import reduction_by
from tedsl.rewrite.products import Powers, Product, Sum, divide, multiply, only_product, plain, tidy
from tedsl.rewrite.share import share
from tedsl.rewrite.tiny import tiny_logarithms
from tedsl.rewrite.totals import Totals

_LOGARITHMS = {"log": 1.0, "log2": 1 / math.log(2), "log10": 1 / math.log(10)}
_LARGEST_INLINE_COEFFICIENT = 12


def log_sum_exp(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stabilise ``log(sum(exp(x)))``, ``exp(x) / sum(exp(x))``, its logarithm, and their gradients."""
    edit = Edit(outputs)
    if not edit.calls("exp") or all(reduction_by("+", op) is None for op in edit.order):
        return outputs
    forms = _Forms()
    for old, op in edit.stages():
        body, values = forms.follow(op)
        forms.remember(edit.rewrite(old, body), values)
    stable = edit.finish()
    precise = tiny_logarithms(stable)
    return precise if stable is outputs else share(precise)


class _Forms:
    def __init__(self) -> None:
        self.totals = Totals()
        self.tensors: dict[Tensor, Sum] = {}

    def follow(self, op: ComputeOp) -> tuple[list[Expr], list[Sum | None]]:
        """Return the new body of ``op``, and the form of each value that has one."""
        units: dict[Expr, Expr] = {axis: ZERO for axis in op.axis if axis.extent is ONE}
        frame = Frame(op.axis, op.name, op.location)
        rebuilt: dict[Expr, Expr] = {}
        forms: dict[Expr, Sum | None] = {}
        for node in post_order(op.body):
            rebuilt[node] = value = with_operands(node, [rebuilt[operand] for operand in node.operands])
            operands = [forms.get(operand) for operand in node.operands]
            if node.dtype not in FLOATS or len(value.operands) != len(operands):
                continue
            if isinstance(value, Read) and value.tensor in self.tensors:
                point = dict(zip(value.tensor.op.axis, substitute_all(value.indices, units), strict=True))
                forms[node] = tidy(product.at(point) for product in self.tensors[value.tensor])
            elif isinstance(value, Call) and value.function == "exp":
                forms[node] = [Product(Term(fold.const(1, value.dtype)), {value: 1})]
            elif isinstance(value, Reduce) and operands[1] and value.reducer.operator == "+":
                forms[node] = self._summed(frame, value, operands[1])
            elif any(operands):
                rebuilt[node], forms[node] = self._step(frame, value, operands)
        return [rebuilt[value] for value in op.body], [forms.get(value) for value in op.body]

    def remember(self, op: ComputeOp, forms: Sequence[Sum | None]) -> None:
        frame = Frame(op.axis, f"{op.name}_scale", op.location)

        def held(product: Product) -> Product:
            value, guards = product.coefficient.value, product.coefficient.guards
            nodes = post_order((value,))
            costly = any(isinstance(node, Call) and node.function != "negate" for node in nodes)
            if costly or len(nodes) > _LARGEST_INLINE_COEFFICIENT:
                return product.with_coefficient(frame.held(value, guards))
            return product

        for tensor, form in zip(op.outputs, forms, strict=True):
            if form and any(product.powers for product in form):
                self.tensors[tensor] = [held(product) for product in form]

    def _step(self, frame: Frame, node: Expr, forms: Sequence[Sum | None]) -> tuple[Expr, Sum | None]:
        """Return what to compute for ``node``, and its form."""
        sums = [form or plain(operand) for operand, form in zip(node.operands, forms, strict=True)]
        is_hazardous = not all(self.totals.is_safe(form) for form in forms if form)
        match node:
            case Binary("*" | "/" as operator):
                form = (multiply if operator == "*" else divide)(*sums)
                if operator == "/" and any(
                    isinstance(base, Call) for each in sums[1] for base in each.powers
                ):
                    is_hazardous = True
                cured = form and is_hazardous and self.totals.is_safe(form)
                return self.totals.value(form, frame) if form and cured else node, form
            case Binary("+", total, Cast(_, Binary("==", same, Const(0)))) if same is total:
                return node, forms[0]  # The divisor in the gradient of a `LogOfTotal`.
            # Multiplying out a sum can lose accuracy, so it is worth it only to reach a hazard.
            case Binary("+" | "-" as operator) if is_hazardous:
                return node, tidy([*sums[0], *(sums[1] if operator == "+" else _negated(sums[1]))])
            case Call("negate"):
                return node, _negated(sums[0])
            case Select(Binary("==", Checked() as a, b) as check, _, zero) if a is b:
                return node, [
                    each.with_coefficient(fold.select(check, each.coefficient.value, zero))
                    for each in sums[1]
                ]
            case Select(condition):
                sides = (condition, sums[1]), (~condition, sums[2])
                return node, tidy(product.after(guard) for guard, side in sides for product in side)
            case Call(function) if function in _LOGARITHMS:
                if (logarithm := self.totals.logarithm(sums[0], frame)) is not None:
                    return logarithm * _LOGARITHMS[function], None
        return node, None

    def _summed(self, frame: Frame, reduction: Reduce, form: Sum) -> Sum | None:
        axes, one = reduction.axes, fold.const(1, reduction.dtype)
        product = only_product(form)
        if product and len(product.powers) == 1:
            ((base, power),) = product.powers.items()
            exact = all(not each.powers for each in form if each.vanishes)
            if isinstance(base, Call) and power == 1 and exact and not base.free.isdisjoint(axes):
                weight, guards = product.coefficient.value, product.coefficient.guards
                where = all_in_turn((reduction.where, *guards))
                steady = weight.free.isdisjoint(axes) and (where is TRUE or is_total(weight))
                total = self.totals.add(frame, None if steady else weight, base, axes, where)
                return None if total is None else [Product(Term(weight if steady else one), {total: 1})]
        if self.totals.is_safe(form):
            return None
        # Leave outside the sum the bases that do not vary along it, and that its terms can spare.
        groups: dict[object, tuple[Powers, list[Product]]] = {}
        for product in form:
            split = self._spare(product, axes)
            if split is None:
                return None
            outside, inside = split
            key = frozenset((id(base), power) for base, power in outside.items())
            groups.setdefault(key, (outside, []))[1].append(inside)
        sums = []
        for outside, products in groups.values():
            value = self.totals.value(products, frame)
            if value is not fold.const(0, value.dtype):
                sums.append(
                    Product(Term(frame.reduce(reduction.reducer, value, axes, reduction.where, "")), outside)
                )
        return tidy(sums)

    def _spare(self, product: Product, axes: Sequence[Axis]) -> tuple[Powers, Product] | None:
        """Take steady bases out of ``product``, one power at a time, until what is left is safe."""
        inside = dict(product.powers)
        outside: dict[Expr, int] = {}
        steady = [
            base
            for base in inside
            if base.free.isdisjoint(axes) and is_total(base) and isinstance(base, Read)
        ]
        while not self.totals.is_safe([rest := Product(product.coefficient, inside, product.vanishes)]):
            base = next((base for base in steady if base in inside), None)
            if base is None:
                return None
            step = 1 if inside[base] > 0 else -1
            outside[base] = outside.get(base, 0) + step
            inside[base] -= step
            if not inside[base]:
                del inside[base]
        return outside, rest


def _negated(form: Sum) -> Sum:
    return [product.with_coefficient(-product.coefficient.value) for product in form]
