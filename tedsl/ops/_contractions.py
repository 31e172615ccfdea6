"""Sums of products: ``matmul``, ``dot``, ``outer`` and ``einsum``."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.errors import DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, promote
from tedsl.ir.expr import Expr
from tedsl.lang import reducers, tag
from tedsl.lang.broadcast import broadcast_read
from tedsl.lang.compute import compute
from tedsl.lang.declare import reduce_axis
from tedsl.lang.tensor import Extent, Tensor, same_extent
from tedsl.ops._arguments import as_tensor, shown
from tedsl.ops._elementwise import multiply
from tedsl.ops._shapes import ravel

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_ASSUMED_EXTENT = 1024
"""What a symbolic extent counts as, in choosing the order of contractions."""


class _Factor(NamedTuple):
    """A tensor with a label for each axis: a letter, or for those under ``...`` a negative number."""

    tensor: Tensor
    labels: Sequence[str]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the matrix product. Leading axes broadcast, and a vector is a row or a column as it must be."""
    a, b = (as_tensor(each, "an input of matmul") for each in (a, b))
    _check_inner(a, b, "matmul")
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (a, b), "matmul")


def dot(a: Any, b: Any) -> Tensor:
    """Return the sum of products over the last axis of ``a`` and the second-last, or only, one of ``b``.

    Unlike in ``matmul``, all other axes of both are kept. With no axes, either is simply a factor.
    """
    if any(isinstance(each, fold.SCALAR_TYPES) for each in (a, b)):
        return as_tensor(multiply(a, b), "the product")
    a, b = (as_tensor(each, "an input of dot") for each in (a, b))
    if not a.ndim or not b.ndim:
        return as_tensor(a * b, "the product")
    _check_inner(a, b, "dot")
    rows, columns = string.ascii_uppercase[: a.ndim - 1], string.ascii_lowercase[: b.ndim - 1]
    return _einsum(f"{rows}z,{columns[:-1]}z{columns[-1:]}->{rows}{columns}", (a, b), "dot")


def outer(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a[i] * b[j]``, taking the elements of each in row-major order."""
    return _einsum("i,j->ij", [ravel(as_tensor(each, "an input of outer")) for each in (a, b)], "outer")


def _check_inner(a: Tensor, b: Tensor, name: str) -> None:
    if not a.ndim or not b.ndim or not same_extent(a.shape[-1], b.shape[max(b.ndim - 2, 0)]):
        raise ShapeError(
            located(
                f"{shown(a)} and {shown(b)}, but {name} needs the last axis of the first to match the "
                f"{'second-last' if b.ndim > 1 else 'only'} axis of the second; transpose one, or use *"
            )
        )


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """Return the sum of products that Einstein's notation describes, as in ``"bij,bjk->bik"``.

    Three or more operands are contracted two at a time, the pair with the smallest result first.
    """
    if not isinstance(subscripts, str):
        raise DTypeError(located(f'einsum takes subscripts such as "ij,jk->ik" first, not {subscripts!r}'))
    return _einsum(subscripts, [as_tensor(each, "an input of einsum") for each in operands], "einsum")


def _einsum(subscripts: str, operands: Sequence[Tensor], name: str) -> Tensor:
    factors, output = _parse(subscripts, operands)
    extents = _extents(factors, name)
    dtype = functools.reduce(promote, (each.dtype for each in operands))
    factors = [_Factor(tensor.astype(dtype), labels) for tensor, labels in factors]

    def needed(pair: tuple[int, int]) -> list[str]:
        outside = {
            *output,
            *(label for k, each in enumerate(factors) if k not in pair for label in each.labels),
        }
        return list(dict.fromkeys(label for k in pair for label in factors[k].labels if label in outside))

    def size(pair: tuple[int, int]) -> int:
        return math.prod(
            n if isinstance(n := extents[each], int) else _ASSUMED_EXTENT for each in needed(pair)
        )

    while len(factors) > 2:
        pair = min(itertools.combinations(range(len(factors)), 2), key=size)
        product = _Factor(_contract([factors[k] for k in pair], needed(pair), extents, name), needed(pair))
        factors = [product, *(each for k, each in enumerate(factors) if k not in pair)]
    result = _contract(factors, output, extents, name)
    if len(operands) > 2:
        # The order of the products follows the sizes.
        return result.op.revised(summary=(subscripts, tuple(operands))).output(result.value_index)
    return result


def _contract(
    factors: Sequence[_Factor], output: Sequence[str], extents: Mapping[str, Extent], name: str
) -> Tensor:
    labels = dict.fromkeys(label for factor in factors for label in factor.labels)
    summed = {each: reduce_axis((0, extents[each]), each) for each in labels if each not in output}

    def element(*i: Expr) -> Expr:
        indices = dict(zip(output, i, strict=True)) | summed
        reads = (broadcast_read(tensor, [indices[each] for each in own]) for tensor, own in factors)
        product = functools.reduce(operator.mul, reads)
        reducer = reducers.max if product.dtype == BOOL else reducers.sum
        return reducer(product, axis=list(summed.values())) if summed else product

    shape = [extents[each] for each in output]
    return compute(shape, element, name, tag.COMM_REDUCE if summed else tag.INJECTIVE)


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[_Factor], list[str]]:
    def refuse(problem: str) -> ShapeError:
        return ShapeError(located(f"einsum cannot use {subscripts!r}: {problem}"))

    def parts(term: str) -> tuple[str, ...]:
        if (match := _TERM.fullmatch(term)) is None:
            raise refuse(f"{term!r} must be letters, with at most one `...`")
        return match.groups("")

    def hidden(count: int) -> list[str]:
        return [str(position) for position in range(-count, 0)]

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise refuse(f"it describes {len(terms)} operands, but was given {len(operands)}")
    factors, most_hidden = [], 0
    for term, tensor in zip(terms, operands, strict=True):
        before, dots, after = parts(term)
        spare = tensor.ndim - len(before + after)
        if spare < 0 or (spare and not dots):
            raise refuse(f"{shown(tensor)}, but {term!r} names {len(before + after)} axes")
        factors.append(_Factor(tensor, [*before, *hidden(spare), *after]))
        most_hidden = max(most_hidden, spare)
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    before, dots, after = parts(right if arrow else "..." + "".join(once))
    if len(set(before + after)) != len(before + after) or not set(before + after) <= set(left):
        raise refuse("each letter of the result must stand there once, and in some operand")
    if most_hidden and not dots:
        raise refuse("the operands have axes under `...`, so the result needs `...` too")
    return factors, [*before, *hidden(most_hidden), *after]


def _extents(factors: Sequence[_Factor], name: str) -> dict[str, Extent]:
    found: dict[str, tuple[Extent, Tensor]] = {}
    for tensor, labels in factors:
        own: dict[str, Extent] = {}
        for label, extent in zip(labels, tensor.shape, strict=True):
            if not same_extent(own.setdefault(label, extent), extent):
                raise ShapeError(located(f"{shown(tensor)}, so its axes {label!r} have no common diagonal"))
            known, owner = found.get(label, (1, tensor))
            if same_extent(known, 1):
                found[label] = extent, tensor
            elif not same_extent(extent, 1) and not same_extent(extent, known):
                which = f"the axis {label!r}" if label.isalpha() else "a leading axis"
                message = (
                    f"{shown(owner)} and {shown(tensor)}, so in {name} {which} is both {known} and {extent}"
                )
                raise ShapeError(located(f"{message}; make them equal, or one of them 1"))
    return {label: extent for label, (extent, _) in found.items()}
