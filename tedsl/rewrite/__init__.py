"""Algebraic rewrites of a tensor graph, found from its expressions and never from names.

A rewrite takes the outputs of a graph and returns one replacement for each: the very same tensors
if it has nothing to do. Operations that it leaves alone, with all that they read, are reused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tedsl.lang.tensor import Tensor
from tedsl.rewrite import canonical
from tedsl.rewrite.compact_rows import compact_rows
from tedsl.rewrite.copies import drop_copies
from tedsl.rewrite.defer_scale import defer_scale
from tedsl.rewrite.free_sorts import free_sorts
from tedsl.rewrite.hoist_initial_values import hoist_initial_values
from tedsl.rewrite.inline_gathers import inline_gathers
from tedsl.rewrite.leave_one_out import leave_one_out
from tedsl.rewrite.log_sum_exp import log_sum_exp
from tedsl.rewrite.masked_regions import masked_regions
from tedsl.rewrite.mixed_signs import mixed_signs
from tedsl.rewrite.negative_exponents import negative_exponents
from tedsl.rewrite.online import online
from tedsl.rewrite.parallel_scans import (
    split_lone_scans,
    split_lone_unit_scans,
    split_scans,
    split_unit_scans,
)
from tedsl.rewrite.plain_products import plain_products
from tedsl.rewrite.privatise_scatters import privatise_scatters
from tedsl.rewrite.recompute_views import recompute_views
from tedsl.rewrite.reproducible_scatters import reproducible_scatters
from tedsl.rewrite.reuse_exponentials import reuse_exponentials
from tedsl.rewrite.round_factors import round_factors
from tedsl.rewrite.scans import save_residuals, scans
from tedsl.rewrite.share import share
from tedsl.rewrite.sparse_sums import sparse_sums
from tedsl.rewrite.stabilise import stabilise, stabilise_scans
from tedsl.rewrite.sum_gathers import sum_gathers
from tedsl.rewrite.sum_picks import sum_picks
from tedsl.rewrite.sum_scatters import sum_scatters
from tedsl.rewrite.tiny import tiny_logarithms
from tedsl.rewrite.widen_accumulators import widen_accumulators

__all__ = ["DEFAULT_REWRITES", "REWRITES"]

REWRITES: dict[str, Callable[[Sequence[Tensor]], Sequence[Tensor]]] = {
    "hoist_initial_values": hoist_initial_values,
    "save_residuals": save_residuals,
    "skip_views": canonical.skip_views,
    "stabilise_scans": stabilise_scans,
    "stabilise": stabilise,
    "widen_accumulators": widen_accumulators,
    "share": share,
    "tiny_logarithms": tiny_logarithms,
    "log_sum_exp": log_sum_exp,
    "reuse_exponentials": reuse_exponentials,
    "views": canonical.views,
    "axes": canonical.axes,
    "factors": canonical.factors,
    "drop_copies": drop_copies,
    "scans": scans,
    "split_lone_unit_scans": split_lone_unit_scans,
    "split_unit_scans": split_unit_scans,
    "split_lone_scans": split_lone_scans,
    "split_scans": split_scans,
    "widen_rows": canonical.widen_rows,
    "free_sorts": free_sorts,
    "sparse_sums": sparse_sums,
    "sum_gathers": sum_gathers,
    "recompute_views": recompute_views,
    "online": online,
    "sum_scatters": sum_scatters,
    "sum_picks": sum_picks,
    "defer_scale": defer_scale,
    "leave_one_out": leave_one_out,
    "negative_exponents": negative_exponents,
    "privatise_scatters": privatise_scatters,
    "reproducible_scatters": reproducible_scatters,
    "compact_rows": compact_rows,
    "masked_regions": masked_regions,
    "inline_gathers": inline_gathers,
    "plain_products": plain_products,
    "round_factors": round_factors,
    "mixed_signs": mixed_signs,
}
"""In the order in which they run. No template applies "log_sum_exp", but stored traces name it."""

DEFAULT_REWRITES = (
    "hoist_initial_values",
    "save_residuals",
    "skip_views",
    "stabilise_scans",
    "stabilise",
    "widen_accumulators",
    "share",
    "tiny_logarithms",
    "reuse_exponentials",
    "views",
    "axes",
    "factors",
    "drop_copies",
    "scans",
)
"""Those that every template applies. The others pay only for long rows, or on some machines."""
