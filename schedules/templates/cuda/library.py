"""Hand a large, plain product to cuBLAS, if the target has it."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.analysis.access import nonunit
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, HALVES
from tedsl.ir.expr import ONE, TRUE, ZERO, Axis, Binary, Const, Read
from tedsl.ir.simplify import simplify
from tedsl.schedules.fusion.chunks import Chunks, Part
from tedsl.schedules.fusion.costs import volume
from tedsl.schedules.fusion.flow import Node
from tedsl.schedules.inlining import expanded
from tedsl.schedules.intrinsics import CUBLAS, MMA_TF32
from tedsl.schedules.precision import stored_dtype
from tedsl.schedules.stage import Stage
from tedsl.schedules.templates.cuda.contraction import find_contraction
from tedsl.schedules.templates.cuda.epilogues import find_epilogue
from tedsl.schedules.templates.loops import order_first
from tedsl.schedules.templates.request import Request

_LEAST_MULTIPLICATIONS = 2**28
_LEAST_SIDE = 32
_DEPTH_PAST_AN_EPILOGUE = 512
"""From this depth on, the library gains more on the arithmetic than a pass over the result costs."""

Groups = list[list[Axis]]
"""The axes of the batch, the rows, the columns and the depth."""


def find_library_products(nodes: Sequence[Node], chunks: Chunks, request: Request) -> dict[Stage, Groups]:
    found = {}
    for node in nodes if CUBLAS.runs_on(request.target) else ():
        if node.stage._scan or request.is_custom(node.stage) or find_contraction(node) is None:
            continue
        groups = _as_matrices(node, chunks)
        if groups and request.choices.flag(f"{node.key}.library", _pays(node, groups, chunks, request)):
            found[node.stage] = groups
    return found


def _pays(node: Node, groups: Groups, chunks: Chunks, request: Request) -> bool:
    if volume(node.axes) < _LEAST_MULTIPLICATIONS or min(map(volume, groups[1:])) < _LEAST_SIDE:
        return False
    dtype = node.all_reads()[0].dtype
    on_tensor_cores = dtype in HALVES or (dtype in MMA_TF32.functions and MMA_TF32.runs_on(request.target))
    shallow = on_tensor_cores and volume(groups[3]) < _DEPTH_PAST_AN_EPILOGUE
    if node.stage in chunks.repeated:
        # Every phase must get the same values, whatever reads them there.
        return not shallow
    return not (shallow and find_epilogue(node, chunks, request))


def _as_matrices(node: Node, chunks: Chunks) -> Groups | None:
    """Return the axes by their role, if each role is one even stride in every tensor that has it."""
    stage, schedule = node.stage, node.stage._schedule
    where, value = expanded(stage)[0].operands
    match fold.uncast(value):
        case Binary("*", left, right) if where is TRUE:
            a, b = fold.uncast(left), fold.uncast(right)
        case _:
            return None
    if not isinstance(a, Read) or not isinstance(b, Read):
        return None
    dtype, other = (stored_dtype(schedule, each.tensor) for each in (a, b))
    result = stage.output()
    widens = dtype in HALVES and result.dtype == "float32"
    if dtype != other or dtype not in FLOATS or not (widens or result.dtype == a.dtype == b.dtype):
        return None
    if node.is_output and result.dtype in HALVES and (node.readers or dtype != result.dtype):
        return None
    axes, accesses = nonunit(node.axes), (Read(result, node.spatial), a, b)
    roles = ((True, True, True), (True, True, False), (True, False, True), (False, True, True))
    groups = [[axis for axis in axes if tuple(axis in x.free for x in accesses) == role] for role in roles]
    if sum(map(len, groups)) < len(axes) or any(each.dom.min is not ZERO for each in axes):
        return None
    if any(isinstance(variable, Axis) for axis in axes for variable in axis.extent.free):
        return None
    part = chunks.part(stage)
    if any(axis in part.sizes for group in groups for axis in group[1:]):
        return None
    return groups if all(_is_strided(each, groups) for each in accesses) else None


def _is_strided(access: Read, groups: Groups) -> bool:
    dimensions = [
        (index, extent)
        for index, extent in zip(access.indices, map(fold.index, access.tensor.shape), strict=True)
        if extent is not ONE
    ]
    places: dict[Axis, int] = {}
    for position, (index, _) in enumerate(dimensions):
        axes = [axis for group in groups for axis in group if axis in index.free]
        if len(axes) > 1 or not isinstance(simplify(index - sum(axes)), Const) or places.keys() & set(axes):
            return False
        places |= dict.fromkeys(axes, position)
    for group in (each for each in groups if each and each[0] in places):
        for offset, axis in enumerate(group[1:], 1):
            if places[axis] != places[group[0]] + offset or dimensions[places[axis]][1] is not axis.extent:
                return False
    # Readers may need just one index of a spatial axis, and the axis before it would not be contiguous.
    sides = [group for group in groups[1:3] if len(group) == 1] + groups[3:]
    return any(places.get(group[-1]) == len(dimensions) - 1 for group in sides)


def schedule_library_product(node: Node, groups: Groups, part: Part) -> None:
    stage = node.stage
    loops = [part.loop(axis) for group in groups for axis in group]
    shared = part.shared
    units = [leaf for leaf in stage.leaf_iter_vars if leaf not in {*shared, *loops}]
    order = sorted((*units, *loops), key=lambda loop: loop.kind == "reduce")
    order_first(stage, (*shared, *order))
    stage.tensorize(order[0], CUBLAS.name)
