"""The passes that only a GPU needs, in their order."""

from __future__ import annotations

from tedsl.codegen.cuda.passes.allocations import sink_allocations
from tedsl.codegen.cuda.passes.approximate import approximate_functions
from tedsl.codegen.cuda.passes.async_copies import select_async_copies
from tedsl.codegen.cuda.passes.barriers import insert_barriers
from tedsl.codegen.cuda.passes.combine import expand_combines
from tedsl.codegen.cuda.passes.forward_stores import forward_stores
from tedsl.codegen.cuda.passes.gather_threads import gather_threads
from tedsl.codegen.cuda.passes.hoist_loads import hoist_loads
from tedsl.codegen.cuda.passes.hoist_tests import hoist_tests
from tedsl.codegen.cuda.passes.lanes import expand_lanes
from tedsl.codegen.cuda.passes.matrix_instructions import select_matrix_instructions
from tedsl.codegen.cuda.passes.merge_combines import merge_combines
from tedsl.codegen.cuda.passes.pad_banks import pad_banks
from tedsl.codegen.cuda.passes.peel_edges import peel_edges
from tedsl.codegen.cuda.passes.pipeline import pipeline_copies
from tedsl.codegen.cuda.passes.poison import poison_results
from tedsl.codegen.cuda.passes.prefetch_fragments import prefetch_fragments
from tedsl.codegen.cuda.passes.single_writer import choose_writers
from tedsl.codegen.cuda.passes.skip_idle_blocks import skip_idle_blocks
from tedsl.codegen.cuda.passes.slices import slice_scratch
from tedsl.codegen.cuda.passes.swizzle import swizzle_tiles
from tedsl.codegen.cuda.passes.version_searches import version_searches
from tedsl.codegen.cuda.passes.version_tiles import version_tiles
from tedsl.codegen.cuda.passes.version_vectors import version_vectors
from tedsl.codegen.cuda.passes.virtual_threads import interleave_virtual_threads
from tedsl.codegen.passes.fuse_multiply_adds import fuse_multiply_adds
from tedsl.ir.stmt import Function
from tedsl.target import Target

EARLY_PASSES = (
    sink_allocations,
    interleave_virtual_threads,
    forward_stores,
    choose_writers,
    pipeline_copies,
    insert_barriers,
    slice_scratch,
)
"""These come before the common passes, while guards are innermost and all threads run the same loops."""
LATE_PASSES = (
    gather_threads,
    pad_banks,
    hoist_loads,
    poison_results,
    skip_idle_blocks,
    version_tiles,
    select_matrix_instructions,
    prefetch_fragments,
    select_async_copies,
    peel_edges,
    version_vectors,
    version_searches,
    merge_combines,
    expand_lanes,
    swizzle_tiles,
    hoist_tests,
    expand_combines,
    approximate_functions,
    fuse_multiply_adds,
)
"""These come after the common passes, and leave what the emitter can write down line by line."""


def synchronize(function: Function, target: Target) -> Function:
    """Return the loops as scheduled, with their writers and barriers: the form that the verifier reads."""
    return insert_barriers(choose_writers(sink_allocations(function, target), target), target)
