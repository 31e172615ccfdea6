"""From a schedule to code: every step and every pass, in order, for both targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tedsl.codegen.cuda.passes.allocations import sink_allocations
from tedsl.codegen.cuda.passes.approximate import approximate_functions
from tedsl.codegen.cuda.passes.async_copies import select_async_copies
from tedsl.codegen.cuda.passes.barriers import insert_barriers
from tedsl.codegen.cuda.passes.combine import expand_combines
from tedsl.codegen.cuda.passes.distribute import distribute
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
from tedsl.codegen.intrinsics.declared_calls import select_declared_calls
from tedsl.codegen.intrinsics.dot_instructions import select_dot_products
from tedsl.codegen.lower.assemble import assemble
from tedsl.codegen.lower.freeze import freeze
from tedsl.codegen.lower.signature import Interface
from tedsl.codegen.passes.branch_on_regions import branch_on_regions
from tedsl.codegen.passes.check_first import check_first
from tedsl.codegen.passes.drop_repeated_checks import drop_repeated_checks
from tedsl.codegen.passes.expand_math import expand_math
from tedsl.codegen.passes.fuse_multiply_adds import fuse_multiply_adds
from tedsl.codegen.passes.hoist_guards import hoist_guards
from tedsl.codegen.passes.partition import partition_loops
from tedsl.codegen.passes.simplify import simplify_loops
from tedsl.codegen.passes.skip_masked_tiles import skip_masked_tiles
from tedsl.codegen.passes.software_pipeline import software_pipeline
from tedsl.codegen.passes.strip_mine import strip_mine
from tedsl.codegen.passes.unclamp_loads import unclamp_loads
from tedsl.codegen.passes.unroll_limit import limit_unrolling
from tedsl.codegen.passes.vectorize import vectorize
from tedsl.codegen.passes.version_loops import version_loops
from tedsl.ir.stmt import Function
from tedsl.lang.tensor import Tensor
from tedsl.schedules.schedule import Schedule
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.codegen.cuda.program import DeviceProgram
    from tedsl.codegen.llvm.abi import HostProgram

Pass = Callable[[Function, Target], Function]
Observer = Callable[[str, Function], Any]
Phase = Literal["build", "optimize", "select"]

FIRST_PASS = "build_loops"
"""The name under which an observer sees the loops as scheduled."""

CPU, GPU, BOTH = ("llvm",), ("cuda",), ("llvm", "cuda")

PASSES: Mapping[Phase, Sequence[tuple[Pass, Sequence[str]]]] = {
    # These leave the loops as scheduled, still scalar: the form that the verifier reads.
    "build": (
        (simplify_loops, BOTH),
        (drop_repeated_checks, CPU),
        (distribute, GPU),
    ),
    # These leave what `te.lower` shows.
    "optimize": (
        # The GPU's come first, while guards are innermost and all threads run the same loops.
        (sink_allocations, GPU),
        (interleave_virtual_threads, GPU),
        (forward_stores, GPU),
        (choose_writers, GPU),
        (pipeline_copies, GPU),
        (insert_barriers, GPU),
        (slice_scratch, GPU),
        (drop_repeated_checks, GPU),
        (check_first, BOTH),
        (strip_mine, BOTH),
        (limit_unrolling, BOTH),
        (skip_masked_tiles, CPU),
        (hoist_guards, BOTH),
        (branch_on_regions, BOTH),
        (unclamp_loads, CPU),
        (partition_loops, BOTH),
        (software_pipeline, BOTH),
        (version_loops, BOTH),
        (vectorize, BOTH),
        (simplify_loops, BOTH),
    ),
    # These leave only what the machine has instructions for, so that an emitter merely translates.
    "select": (
        (gather_threads, GPU),
        (pad_banks, GPU),
        (hoist_loads, GPU),
        (poison_results, GPU),
        (select_declared_calls, BOTH),
        (skip_idle_blocks, GPU),
        (version_tiles, GPU),
        (select_matrix_instructions, GPU),
        (prefetch_fragments, GPU),
        (select_async_copies, GPU),
        (peel_edges, GPU),
        (version_vectors, GPU),
        (version_searches, GPU),
        (merge_combines, GPU),
        (expand_lanes, GPU),
        (swizzle_tiles, GPU),
        (hoist_tests, GPU),
        (expand_combines, GPU),
        (approximate_functions, GPU),
        (select_dot_products, CPU),
        (fuse_multiply_adds, BOTH),
        (expand_math, CPU),
    ),
}


def run_passes(function: Function, target: Target, phase: Phase, observe: Observer | None = None) -> Function:
    for each, kinds in PASSES[phase]:
        if target.kind in kinds:
            function = each(function, target)
            if observe:
                observe(each.__name__, function)
    return function


def build_loops(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "kernel",
    overwrites: Mapping[Tensor, Tensor] | None = None,
) -> Function:
    """Return the loops exactly as scheduled, still scalar: the form that the verifier reads."""
    valid = freeze(schedule, args, target, overwrites or {})
    return run_passes(assemble(valid, target, name), target, "build")


def lower(
    schedule: Schedule,
    args: Sequence[Any],
    target: Target,
    name: str = "kernel",
    overwrites: Mapping[Tensor, Tensor] | None = None,
    observe: Observer | None = None,
) -> Function:
    """Return the optimised loops. ``observe`` sees them after each step."""
    function = build_loops(schedule, args, target, name, overwrites)
    if observe:
        observe(FIRST_PASS, function)
    return run_passes(function, target, "optimize", observe)


def emit_llvm(function: Function, target: Target, observe: Observer | None = None) -> HostProgram:
    """Return the LLVM IR of what ``lower`` returns."""
    from tedsl.codegen.llvm.emit import emit

    return emit(run_passes(function, target, "select", observe), target)


def emit_cuda(function: Function, target: Target, observe: Observer | None = None) -> DeviceProgram:
    """Return the CUDA C of what ``lower`` returns, and the launches that run it."""
    from tedsl.codegen.cuda.emit import emit

    return emit(run_passes(function, target, "select", observe), Interface(function), target)
