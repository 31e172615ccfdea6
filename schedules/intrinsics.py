"""The intrinsics that ``tensorize`` can name, as data: what each computes, and where its operands lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tedsl.ir.expr import Expr, Var
from tedsl.ir.stmt import THREAD_INDICES
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """Something that can stand in for the loops of a sum. A trace and the loop IR know it by ``name``."""

    name: str
    least_arch: int

    def runs_on(self, target: Target) -> bool:
        return target.kind == "cuda" and target.arch >= self.least_arch

    @property
    def requirement(self) -> str:
        return f"a GPU from sm_{self.least_arch} on"


class Fragment(NamedTuple):
    """A lane's share of a factor: ``registers`` 8 by 8 matrices, of which it holds two elements each.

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

CUBLAS = LibraryProduct(name="cublas.gemm", least_arch=0, library="cublas")

INTRINSICS: dict[str, Intrinsic] = {each.name: each for each in (MMA, CUBLAS)}
