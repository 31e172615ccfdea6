"""The intrinsics that ``tensorize`` can name, as data: what each computes, and where its operands lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, BOOL, FLOATS, working_dtype
from tedsl.ir.expr import Binary, Cast, Expr, Var
from tedsl.ir.stmt import THREAD_INDICES
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """Something that can stand in for the loops of a sum. A trace and the loop IR know it by ``name``."""

    name: str

    def runs_on(self, target: Target) -> bool:
        raise NotImplementedError

    @property
    def requirement(self) -> str:
        raise NotImplementedError


class Fragment(NamedTuple):
    """A lane's share of a factor: ``registers`` matrices of 8 rows of 16 bytes, and 4 bytes of each.

    ``corner`` is where the matrix of register ``REGISTER`` starts, as (row or column, depth).
    """

    registers: int
    corner: tuple[Expr, Expr]


@dataclass(frozen=True, eq=False)
class MatrixInstruction(Intrinsic):
    """A warp adds the product of two tiles in shared memory to accumulators in its registers.

    Its scalar body is what each lane would do alone, for every iteration of ``loops``::

        accumulator[element] += left[row, depth] * right[column, depth]
    """

    least_arch: int
    functions: Mapping[str, str]
    """For each dtype of the factors, the device function that issues it. It accumulates in float32."""
    shape: tuple[int, int, int]
    """Rows, columns and depth."""
    lanes: Mapping[str, int]
    """The extent of each thread index that counts the lanes of a warp, the fastest first."""
    loops: Mapping[Var, int]
    element: Expr
    row: Expr
    column: Expr
    depth: Expr
    left: Fragment
    right: Fragment
    option: str | None = None
    """The target's option that allows it, if it rounds its factors."""
    rounding: str | None = None
    """The device function that rounds a register of a fragment in place."""

    def runs_on(self, target: Target) -> bool:
        allowed = self.option is None or self.option in target.features
        return target.kind == "cuda" and target.arch >= self.least_arch and allowed

    @property
    def requirement(self) -> str:
        return f"a GPU from sm_{self.least_arch} on" + (f", with -{self.option}" if self.option else "")


@dataclass(frozen=True, eq=False)
class DotProduct(Intrinsic):
    """A CPU adds short dot products of narrow numbers to a tile or a vector of 32-bit accumulators.

    Its scalar body, with the loops in this order, is::

        accumulator[row, column] += left[row, step, term] * right[step, column, term]

    The last two indices of a factor are contiguous in memory, and the first may have any stride.
    """

    feature: str
    instructions: Mapping[tuple[str, str], str]
    """LLVM's intrinsic for each pair of dtypes, left and right."""
    accumulator: str
    rows: int
    columns: int
    steps: int
    terms: int
    registers: int
    """For the accumulators and the factors together."""

    def runs_on(self, target: Target) -> bool:
        return self.feature in target.features

    @property
    def requirement(self) -> str:
        return f'a CPU with "-mattr=+{self.feature}"'

    @property
    def has_tiles(self) -> bool:
        """Whether its operands are in tile registers, and not in vectors."""
        return self.rows > 1

    @property
    def loops(self) -> dict[str, int]:
        """The extents of the body's loops, without those of one iteration."""
        extents = {"row": self.rows, "column": self.columns, "step": self.steps, "term": self.terms}
        return {name: extent for name, extent in extents.items() if extent > 1}

    def factors(self, term: Expr) -> tuple[Expr, Expr] | None:
        """Return what ``term`` multiplies, before widening, if the accumulators can hold its sum.

        Integers wrap, so the low bits of a 32-bit sum are those of any narrower one.
        """
        if self.accumulator in FLOATS:
            match fold.uncast(term):
                case Binary("*", left, right) if working_dtype(term.dtype) == self.accumulator:
                    return fold.uncast(left), fold.uncast(right)
        elif term.dtype not in (*FLOATS, BOOL) and BITS[term.dtype] <= BITS[self.accumulator]:
            match term:
                case Binary("*", left, right):
                    a, b = (each.value if isinstance(each, Cast) else each for each in (left, right))
                    return a, b
        return None


@dataclass(frozen=True, eq=False)
class LibraryProduct(Intrinsic):
    """The host has a library multiply matrices in global memory. A target names it in ``-libs``.

    Its scalar body, for each batch, row and column, is::

        result[batch, row, column] += left[batch, row, depth] * right[batch, depth, column]
    """

    library: str

    def runs_on(self, target: Target) -> bool:
        return self.library in target.features

    @property
    def requirement(self) -> str:
        return f'"cuda -libs={self.library}"'


REGISTER = Var("register")
_IN_GROUP, _GROUP = THREAD_INDICES["threadIdx.x"], THREAD_INDICES["threadIdx.y"]
_HALF, _PAIR, _TERM = Var("half"), Var("pair"), Var("term")

# The layouts are those of "Matrix Fragments for mma.m16n8k16 with floating point type" in the PTX manual.
MMA = MatrixInstruction(
    name="mma.m16n8k16",
    least_arch=80,
    functions={"bfloat16": "mma_bfloat16", "float16": "mma_float16"},
    shape=(16, 8, 16),
    lanes={"threadIdx.x": 4, "threadIdx.y": 8},
    loops={_HALF: 2, _PAIR: 2, _TERM: 16},
    element=_HALF * 2 + _PAIR,
    row=_HALF * 8 + _GROUP,
    column=_IN_GROUP * 2 + _PAIR,
    depth=_TERM,
    left=Fragment(4, (REGISTER % 2 * 8, REGISTER // 2 * 8)),
    right=Fragment(2, (REGISTER * 0, REGISTER * 8)),
)

# "Matrix Fragments for mma.m16n8k8": the accumulators lie as above, and a register holds one term.
MMA_TF32 = replace(
    MMA,
    name="mma.m16n8k8",
    functions={"float32": "mma_tfloat32"},
    shape=(16, 8, 8),
    loops={_HALF: 2, _PAIR: 2, _TERM: 8},
    left=Fragment(4, (REGISTER % 2 * 8, REGISTER // 2 * 4)),
    right=Fragment(2, (REGISTER * 0, REGISTER * 4)),
    option="tf32",
    rounding="round_to_tfloat32",
)

MATRIX_INSTRUCTIONS = (MMA, MMA_TF32)

CUBLAS = LibraryProduct(name="cublas.gemm", library="cublas")

_HALF_PAIR, _SIGNS = ("bfloat16", "bfloat16"), {"int8": "s", "uint8": "u"}
_BYTE_PAIRS = {(a, b): f"llvm.x86.tdpb{_SIGNS[a]}{_SIGNS[b]}d" for a in _SIGNS for b in _SIGNS}


def _mixed_bytes(instruction: str) -> dict[tuple[str, str], str]:
    return dict.fromkeys([("uint8", "int8"), ("int8", "uint8")], instruction)


# fmt: off
DOT_PRODUCTS = (
    DotProduct("amx.bfloat16", "amx-bf16", {_HALF_PAIR: "llvm.x86.tdpbf16ps"}, "float32",
               rows=16, columns=16, steps=16, terms=2, registers=8),
    DotProduct("amx.int8", "amx-int8", _BYTE_PAIRS, "int32",
               rows=16, columns=16, steps=16, terms=4, registers=8),
    DotProduct("avx512.bfloat16", "avx512bf16", {_HALF_PAIR: "llvm.x86.avx512bf16.dpbf16ps.512"}, "float32",
               rows=1, columns=16, steps=1, terms=2, registers=32),
    DotProduct("avx512.int8", "avx512vnni", _mixed_bytes("llvm.x86.avx512.vpdpbusd.512"), "int32",
               rows=1, columns=16, steps=1, terms=4, registers=32),
    DotProduct("avx.int8", "avxvnni", _mixed_bytes("llvm.x86.avx512.vpdpbusd.256"), "int32",
               rows=1, columns=8, steps=1, terms=4, registers=16),
)
"""The fastest first."""
# fmt: on

INTRINSICS: dict[str, Intrinsic] = {each.name: each for each in (*MATRIX_INSTRUCTIONS, CUBLAS, *DOT_PRODUCTS)}
