"""The rewrite "tiny_logarithms": keep a tiny logarithm of a shifted sum of exponentials.

When one element dominates, the sum is 1 plus terms that rounding loses. So they are also summed
without it, and the logarithm becomes ``log1p`` of that. In ``(peak + log) - x``, the tiny part is
then added last, after the large parts have cancelled.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.autodiff.stages import Frame
from tedsl.ir import fold
from tedsl.ir.expr import ONE, ZERO, Binary, Call, Expr, Read
from tedsl.ir.walk import rewrite_all, substitute, substitute_all
from tedsl.lang.tensor import ComputeOp, Tensor
from tedsl.rewrite.edit import Edit
from tedsl.rewrite.maxima import peak_of, reduction_by, shifted, unfolded


def tiny_logarithms(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn ``log(sum(exp(x - max(x))))`` into ``log1p`` of the terms below the maximum."""
    edit, logarithms = Edit(outputs), _Logarithms()
    if not edit.calls("log"):
        return outputs
    for old, op in edit.stages():
        logarithms.remember(edit.rewrite(old, rewrite_all(op.body, logarithms.rewrite)))
    return edit.finish()


class _Logarithms:
    def __init__(self) -> None:
        self.logarithms: dict[Tensor, Expr | None] = {}
        self.tiny: set[Expr | Tensor] = set()
        self.parts: dict[Expr | Tensor, tuple[Expr, ...]] = {}
        """The peak and the tiny logarithm, for each sum of the two."""

    def remember(self, op: ComputeOp) -> None:
        frame = Frame(op.axis, op.name, op.location)
        for tensor, value in zip(op.outputs, op.body, strict=True):
            if value in self.tiny:
                self.tiny.add(tensor)
            elif value in self.parts:
                self.parts[tensor] = tuple(frame.held(part, (), "_part") for part in self.parts[value])

    def rewrite(self, node: Expr) -> Expr | None:
        match node:
            case Read(tensor) if tensor in self.tiny:
                self.tiny.add(node)
            case Read(tensor, indices) if tensor in self.parts:
                point = dict(zip(tensor.op.axis, indices, strict=True))
                self.parts[node] = substitute_all(self.parts[tensor], point)
            case Call("log", (total,)):
                return self._logarithm(total)
            case Binary("+" | "-" as operator, a, b) if a in self.parts and b not in self.parts:
                return fold.binary(operator, self.parts[a][0], b) + self.parts[a][1]
            case Binary("+" | "-" as operator, a, b) if b in self.parts and a not in self.parts:
                return fold.binary(operator, fold.binary(operator, a, self.parts[b][0]), self.parts[b][1])
            case Binary("+", a, b):
                for peak, logarithm in (a, b), (b, a):
                    if logarithm in self.tiny and peak_of(peak) is not None:
                        self.parts[node] = peak, logarithm
        return None

    def _logarithm(self, total: Expr) -> Expr | None:
        read = unfolded(total)
        if not isinstance(read, Read):
            return None
        if read.tensor not in self.logarithms:
            self.logarithms[read.tensor] = _precise_logarithm(read.tensor)
        if (logarithm := self.logarithms[read.tensor]) is None:
            return None
        result = substitute(logarithm, dict(zip(read.tensor.op.axis, read.indices, strict=True)))
        self.tiny.add(result)
        return result


def _precise_logarithm(tensor: Tensor) -> Expr | None:
    """If ``tensor`` is a shifted sum of exponentials, return a read of its logarithm, in its axes."""
    op = tensor.op
    reduction = reduction_by("+", op)
    if reduction is None or not isinstance(op, ComputeOp):
        return None
    (term,), axes, where = reduction.values, reduction.axes, reduction.where
    match unfolded(term):
        case Call("exp", (exponent,)) if (row := shifted(exponent, axes)) and row.where is where:
            frame = Frame(op.axis, op.name, op.location)
            below = fold.select(row.element == row.peak, fold.const(0, term.dtype), term)
            others = frame.reduce(reduction.reducer, below, axes, where, "_others")
            total = Read(tensor, tuple(ZERO if axis.extent is ONE else axis for axis in op.axis))
            dominated = (others < 0.5) & (total > 0.5) & (total < 1.5)
            return frame.stage(fold.call("log1p", fold.select(dominated, others, total - 1)), "_log")
    return None
