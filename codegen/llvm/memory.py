"""Loads and stores: contiguous, strided or scattered, masked or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tedsl.codegen.llvm.builder import Builder, memory_type, overload, vector_of
from tedsl.ir.dtypes import byte_size

MOST_INTERLEAVED = 32
"""The longest stride that whole vectors and shuffles serve; past it, lanes move one at a time."""


class Access(NamedTuple):
    """Lane k is ``k * stride`` elements past ``pointer``, or with no constant stride, ``steps[k]``."""

    dtype: str
    lanes: int
    pointer: str
    stride: int | None
    steps: str | None
    mask: str | None
    mask_is_plain: bool = False
    """Whether ``is_plain`` holds for the mask."""


def element_pointer(builder: Builder, dtype: str, pointer: str, offset: str | int) -> str:
    # Not `inbounds`: the first lane of a masked vector may lie outside its buffer.
    return (
        pointer
        if str(offset) == "0"
        else builder.value(f"getelementptr {memory_type(dtype)}, ptr {pointer}, i64 {offset}")
    )


def load(builder: Builder, access: Access) -> str:
    """Return the elements as they lie in memory, with zeros where the mask is off."""
    dtype, lanes, pointer, stride, _, mask, _ = access
    kind, align = memory_type(dtype, lanes), byte_size(dtype)
    if lanes == 1:
        if mask is not None:
            builder.declarations["zero"] = "@zero = private constant i64 0, align 8"
            pointer = builder.value(f"select i1 {mask}, ptr {pointer}, ptr @zero")
        return builder.value(f"load {kind}, ptr {pointer}, align {align}")
    if mask is None and stride == 1:
        return builder.value(f"load {kind}, ptr {pointer}, align {align}")
    if mask is None and stride is not None and 0 < abs(stride) <= min(MOST_INTERLEAVED, 2 * lanes):
        return _load_strided(builder, access, stride)
    if mask is not None and stride == 1:
        return _load_masked(builder, access, mask)
    if mask is not None and stride == -1:
        backwards = list(reversed(range(lanes)))
        forwards = access._replace(pointer=element_pointer(builder, dtype, pointer, 1 - lanes))
        value = _load_masked(builder, forwards, builder.shuffle("i1", lanes, mask, "poison", backwards))
        return builder.shuffle(memory_type(dtype), lanes, value, "poison", backwards)
    tail = ((vector_of("i1", lanes), mask or "splat (i1 true)"), (kind, "zeroinitializer"))
    pointers = vector_of("ptr", lanes)
    name = f"llvm.masked.gather.{overload(kind)}.{overload(pointers)}"
    return builder.call(kind, name, (f"{pointers} align {align}", _lane_pointers(builder, access)), *tail)


def _load_masked(builder: Builder, access: Access, mask: str) -> str:
    """Load adjacent lanes. Fences shut two ways in which LLVM 22 drops the mask and reads past an array.

    With AVX-512, it folds the load into an operation with the same mask, and may take it out again
    without one. With AVX, only a lane's sign bit counts, but where it finds one register of a mask to
    be constant, it takes any set bit to mean that the lane is on.
    """
    lanes, size, features = access.lanes, byte_size(access.dtype), builder.target.features
    kind, flags = memory_type(access.dtype, lanes), vector_of("i1", lanes)
    if not access.mask_is_plain and size >= 4 and "avx" in features and "avx512f" not in features:
        signs = vector_of(f"i{8 * size}", lanes)
        mask = _fenced(builder, f"int{8 * size}", lanes, builder.convert("sext", flags, mask, signs))
        mask = builder.value(f"icmp slt {signs} {mask}, zeroinitializer")
    arguments = (f"ptr align {size}", access.pointer), (flags, mask), (kind, "zeroinitializer")
    value = builder.call(kind, f"llvm.masked.load.{overload(kind)}.p0", *arguments)
    return _fenced(builder, access.dtype, lanes, value) if "avx512f" in features else value


def _fenced(builder: Builder, dtype: str, lanes: int, value: str) -> str:
    """Hide from LLVM where a vector comes from. The fence is no instruction, and takes only floats."""
    element, size = memory_type(dtype), byte_size(dtype)
    padded = max(lanes, 4 // size)
    if padded > lanes:
        value = builder.shuffle(element, lanes, value, "zeroinitializer", [*range(padded)])
    kind, floats = vector_of(element, padded), vector_of("float", padded * size // 4)
    value = builder.convert("bitcast", kind, value, floats)
    value = builder.call(floats, f"llvm.arithmetic.fence.{overload(floats)}", (floats, value))
    value = builder.convert("bitcast", floats, value, kind)
    if padded > lanes:
        value = builder.shuffle(element, padded, value, "poison", [*range(lanes)])
    return value


def _load_strided(builder: Builder, access: Access, stride: int) -> str:
    """Load the span between the first and the last lane as whole vectors, and pick from each."""
    lanes, element = access.lanes, memory_type(access.dtype)
    wanted = [lane * stride for lane in range(lanes)]
    low, high = min(wanted), max(wanted) + 1
    result, filled = "poison", [False] * lanes
    for start in range(low, high, lanes):
        start = min(start, high - lanes)
        pointer = element_pointer(builder, access.dtype, access.pointer, start)
        piece = load(builder, access._replace(pointer=pointer, stride=1))
        inside = [start <= offset < start + lanes for offset in wanted]
        picks = [lanes + wanted[k] - start if inside[k] else k if filled[k] else -1 for k in range(lanes)]
        result = builder.shuffle(element, lanes, result, piece, picks)
        filled = [pick >= 0 for pick in picks]
    return result


def _lane_pointers(builder: Builder, access: Access) -> str:
    steps = (
        access.steps or "<" + ", ".join(f"i64 {k * (access.stride or 0)}" for k in range(access.lanes)) + ">"
    )
    return builder.value(
        f"getelementptr {memory_type(access.dtype)}, ptr {access.pointer}, <{access.lanes} x i64> {steps}"
    )


def store(builder: Builder, access: Access, value: str) -> None:
    """Write ``value``, which has the type of memory. A scalar store has no mask."""
    dtype, lanes, pointer, stride, _, mask, _ = access
    kind, align = memory_type(dtype, lanes), byte_size(dtype)
    if lanes == 1 or (mask is None and stride == 1):
        builder.effect(f"store {kind} {value}, ptr {pointer}, align {align}")
        return
    active = (vector_of("i1", lanes), mask or "splat (i1 true)")
    if stride == 1:
        if "avx512f" in builder.target.features and memory_type(dtype) in ("i8", "i16", "i32"):
            # LLVM 22 folds a narrowing into the store, and if just one lane is on, stores the wide element.
            value = _fenced(builder, dtype, lanes, value)
        builder.call(
            "void",
            f"llvm.masked.store.{overload(kind)}.p0",
            (kind, value),
            (f"ptr align {align}", pointer),
            active,
        )
        return
    pointers = vector_of("ptr", lanes)
    name = f"llvm.masked.scatter.{overload(kind)}.{overload(pointers)}"
    builder.call(
        "void", name, (kind, value), (f"{pointers} align {align}", _lane_pointers(builder, access)), active
    )


def store_past_caches(builder: Builder, access: Access, value: str, alignment: int) -> None:
    """Write a whole contiguous vector with non-temporal stores, in pieces of ``alignment`` bytes."""
    builder.declarations["!0"] = "!0 = !{i32 1}"
    kind = memory_type(access.dtype, access.lanes)
    builder.effect(f"store {kind} {value}, ptr {access.pointer}, align {alignment}, !nontemporal !0")


def interleave(builder: Builder, dtype: str, lanes: int, columns: Sequence[str]) -> list[str]:
    """Return the vectors that hold lane 0 of every column, then lane 1 of every column, and so on."""
    element, count = memory_type(dtype), len(columns)
    pieces = []
    for start in range(0, count * lanes, lanes):
        sources = [divmod(position, count) for position in range(start, start + lanes)]
        piece, picks = "poison", [-1] * lanes
        for column in sorted({column for _, column in sources}):
            picks = [
                lanes + lane if origin == column else k if picks[k] >= 0 else -1
                for k, (lane, origin) in enumerate(sources)
            ]
            piece = builder.shuffle(element, lanes, piece, columns[column], picks)
        pieces.append(piece)
    return pieces
