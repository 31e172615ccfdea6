"""Class labels and class weights, as the classification losses take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import ops
from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import INTEGERS
from tedsl.ir.expr import TRUE, Expr
from tedsl.lang import tag
from tedsl.lang.compute import compute
from tedsl.lang.tensor import Extent, Tensor, format_shape, same_shape
from tedsl.ops._arguments import as_indices, as_tensor, inserted, is_integer, replaced, shown
from tedsl.ops._elementwise import multiply_no_nan


def class_axis(scores: Tensor, loss: str) -> int:
    """Return the axis of the classes in a tensor of shape ``(C,)`` or ``(N, C, ...)``."""
    if not scores.ndim:
        raise ShapeError(located(f"{shown(scores)}, but {loss} needs (C,), (N, C) or (N, C, d1, ...)"))
    return min(scores.ndim - 1, 1)


def class_weights(weights: Any, scores: Tensor, axis: int) -> Tensor | None:
    """Return one weight for each class of ``scores``, in their dtype."""
    if weights is None:
        return None
    if isinstance(weights, list | tuple):
        weights = ops.array(weights, scores.dtype)
    weights = as_tensor(weights, "the class weights")
    if not same_shape(weights.shape, [scores.shape[axis]]):
        message = f"{shown(weights)} and {shown(scores)}, but there must be one weight for each class"
        raise ShapeError(located(f"{message}: the shape ({scores.shape[axis]},)"))
    return weights.astype(scores.dtype)


@dataclass(frozen=True, eq=False)
class Labels:
    """A class for each position of ``targets``. A row is all the classes' scores at one position."""

    targets: Tensor
    axis: int
    """Where the class stands among the indices of a score."""
    weights: Tensor | None
    ignore_index: int | Expr | None

    @classmethod
    def of(cls, scores: Tensor, targets: Any, weights: Any, ignore_index: Any, loss: str) -> Labels:
        axis = class_axis(scores, loss)
        targets = as_indices(targets, f"the labels of {loss}")
        wanted: Sequence[Extent] = replaced(scores.shape, axis)
        if not wanted and same_shape(targets.shape, (1,)):
            targets = ops.reshape(targets, ())
        if not same_shape(targets.shape, wanted):
            one_hot = same_shape(targets.shape, scores.shape)
            fix = (
                "If they are one-hot, use ops.argmax"
                if one_hot
                else "If the classes are last, reshape to (N, C)"
            )
            raise ShapeError(
                located(
                    f"{shown(scores)} and {shown(targets)}, but with the classes on axis {axis}, {loss} "
                    f"needs labels of shape {format_shape(wanted)}. {fix}"
                )
            )
        is_size = isinstance(ignore_index, Expr) and ignore_index.dtype in INTEGERS
        if not (ignore_index is None or is_size or is_integer(ignore_index)):
            given = "a float" if isinstance(ignore_index, Expr) else repr(ignore_index)
            raise DTypeError(located(f"ignore_index must be an integer or None, not {given}"))
        return cls(targets, axis, class_weights(weights, scores, axis), ignore_index)

    def label(self, *position: Expr) -> Expr:
        return fold.index(self.targets(*position))

    def is_counted(self, *position: Expr) -> Expr:
        return TRUE if self.ignore_index is None else self.label(*position) != self.ignore_index

    def is_label(self, *indices: Expr) -> Expr:
        """Whether the score at ``indices`` is that of its row's label."""
        return indices[self.axis] == self.label(*replaced(indices, self.axis))

    def picked(self, scores: Tensor, *position: Expr) -> Expr:
        """Return the label's score, which exists only in a row that counts."""
        return scores(*inserted(position, self.axis, self.label(*position)))

    def weight(self, *position: Expr) -> Any:
        return 1 if self.weights is None else self.weights(self.label(*position))

    def weighted(self, loss: Expr, *position: Expr) -> Expr:
        """Return ``loss`` times its label's weight. A weight of 0 removes an infinite loss too."""
        return loss if self.weights is None else multiply_no_nan(self.weight(*position), loss)

    def rows(self, formula: Callable[..., Any], name: str = "row_loss") -> Tensor:
        """Return ``formula`` at each position that counts and 0 at the others, where it reads nothing."""
        return compute(
            self.targets.shape,
            lambda *i: fold.select(self.is_counted(*i), formula(*i), 0),
            name,
            tag.INJECTIVE,
        )

    def divisor(self) -> Tensor:
        """Return what a mean divides by: the sum of the counted labels' weights, or their number."""
        return ops.sum(self.rows(self.weight, "row_weight"))
