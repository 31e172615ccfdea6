"""The canonical form, in which the spelling of views, slices and products no longer shows.

It is four rewrites, and one more that the planner may add.
None changes a value, though a sum may add its terms in another order.
"""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.lang.tensor import Tensor
from tedsl.rewrite.canonical.decided import decide_tests
from tedsl.rewrite.canonical.factors import inline_outer_products, name_factors
from tedsl.rewrite.canonical.layouts import match_layouts, order_axes
from tedsl.rewrite.canonical.merging import merge_rows
from tedsl.rewrite.canonical.reindex import reindex
from tedsl.rewrite.canonical.shortcuts import skip_views
from tedsl.rewrite.canonical.shrinking import shrink
from tedsl.rewrite.canonical.splitting import split_reshaped_axes
from tedsl.rewrite.canonical.widening import widen_slices

__all__ = ["axes", "factors", "skip_views", "views", "widen_rows"]

_MOST_WIDENINGS = 8


def views(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Turn views into index arithmetic, and compute each stage only where it is read."""
    return shrink(decide_tests(reindex(outputs, {})))


def axes(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give the stages on both sides of a reshape or a slice the same axes, so that they can share loops."""
    outputs = inline_outer_products(outputs)
    if (split := split_reshaped_axes(outputs)) is not outputs:
        outputs = shrink(split)
    return merge_rows(order_axes(widen_slices(outputs)))


def factors(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Make each reused factor of a sum a plain read, and lay a sum out as the output that it is for."""
    return match_layouts(name_factors(outputs))


def widen_rows(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Go on where ``axes`` stops: of several nested slices of a tensor's rows, it widens only the longest."""
    split = widened = split_reshaped_axes(outputs)
    for _ in range(_MOST_WIDENINGS):
        if (wider := widen_slices(widened)) is widened:
            break
        widened = wider
    return outputs if widened is split else merge_rows(widened)
