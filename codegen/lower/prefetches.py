"""Lower ``prefetch``: one hint for each cache line that a later iteration will read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tedsl.codegen.lower.bindings import Bindings
from tedsl.codegen.lower.bounds import facts_inside
from tedsl.codegen.lower.placement import Nest
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ZERO, Const, Expr, Has, Var
from tedsl.ir.interval import interval
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Body, For, LoopKind, Prefetch
from tedsl.ir.walk import substitute
from tedsl.lang.tensor import Tensor, same_shape
from tedsl.schedules.frozen import Prefetching
from tedsl.target import LINE_BYTES

_MOST_UNROLLED_LINES = 8


def prefetches(nest: Nest, nests: Sequence[Nest], bindings: Bindings) -> Iterator[tuple[int, Body]]:
    """Yield the hints of a stage, each with the number of its loops that stand around them."""
    for request in nest.stage.prefetches:
        yield request.depth, _hints(request, nest, len(nest.outer) + request.depth, nests, bindings)


def _hints(request: Prefetching, nest: Nest, depth: int, nests: Sequence[Nest], bindings: Bindings) -> Body:
    def stands_for(tensor: Tensor) -> bool:
        alike = request.along is not None and same_shape(tensor.shape, request.tensor.shape)
        return alike or tensor is request.tensor

    loop = nest.path[depth - 1]
    stored = bindings.of.get(request.tensor)
    inside = [each for each in nests if len(each.path) >= depth and each.path[depth - 1] is loop]
    found = [(reader, read) for reader in inside for read in reader.reads if stands_for(read.tensor)]
    # Something computed inside a loop has no later part to fetch yet.
    if (
        not stored
        or not found
        or any(each.outer and each.stage.origin_op is request.tensor.op for each in nests)
    ):
        return ()
    reader, read = min(found, key=lambda pair: any(index.has & Has.READ for index in pair[1].indices))
    facts, running = facts_inside(reader.path), [each.variable for each in reader.path[depth:]]
    indices: list[Expr] = []
    counters: list[tuple[Var, Expr]] = []
    binding = stored[0]
    point = [substitute(index, reader.point) for index in read.indices]
    later = {loop.variable: loop.variable + request.offset} if request.along is None else {}
    if request.along is not None:
        point[request.along] += request.offset
    for position, index in enumerate(binding.indices(point)):
        covered = interval(simplify(index, facts), running, facts)
        if covered is None:
            return ()
        step = LINE_BYTES // byte_size(binding.buffer.dtype) if position == len(binding.layout) - 1 else 1
        counters.append((Var("line"), simplify((covered.last - covered.first) // step + 1)))
        indices.append(substitute(covered.first, later) + counters[-1][0] * step)
    # The lanes of a vector cannot run a loop different numbers of times.
    lanes = {each.variable for each in nest.path[:depth] if each.kind is LoopKind.VECTOR}
    if any(not lanes.isdisjoint(count.free) for _, count in counters):
        return ()
    body: Body = (Prefetch(binding.buffer, tuple(map(fold.index, indices))),)
    for counter, count in reversed(counters):
        short = (
            isinstance(count, Const) and count.value <= _MOST_UNROLLED_LINES and counter is counters[-1][0]
        )
        body = (For(counter, ZERO, count, body, LoopKind.UNROLLED if short else LoopKind.SERIAL),)
    return body
