"""A matrix product, from three plain loops to packed panels, timed at each step.

The formula never changes. Each step takes away what held the one before it back.
"""

import argparse
import timeit

import numpy as np

import tedsl as te

CPU = te.parse_target("llvm")
# The tile's accumulators, one row of B and one element of A must all fit in the registers.
TILE_ROWS = 6
TILE_COLUMNS = CPU.vector_bytes // 4 * (4 if CPU.vector_registers >= 32 else 2)


def product(n: int, k: int, m: int) -> tuple[te.Schedule, te.Tensor, te.Tensor, te.Tensor]:
    """Return the plain schedule of ``C = A @ B``, and the three tensors."""
    A, B = te.placeholder((n, k), name="A"), te.placeholder((k, m), name="B")
    depth = te.reduce_axis((0, k), name="k")
    C = te.compute((n, m), lambda i, j: te.sum(A[i, depth] * B[depth, j], axis=depth), name="C")
    return te.create_schedule(C.op), A, B, C


def naive(n: int, k: int, m: int) -> te.Kernel:
    """one element at a time, down a column of B"""
    s, A, B, C = product(n, k, m)
    return te.build(s, [A, B, C])


def vectorized(n: int, k: int, m: int) -> te.Kernel:
    """a run of columns at a time, so that B is read along its rows"""
    s, A, B, C = product(n, k, m)
    column, lane = s[C].split(C.op.axis[1], TILE_COLUMNS)
    s[C].reorder(column, *C.op.reduce_axis, lane)
    s[C].vectorize(lane)
    return te.build(s, [A, B, C])


def tile_in_registers(s: te.Schedule, C: te.Tensor) -> te.Expr:
    """Return the loop over panels of columns. The loops inside the reduction become accumulators."""
    row_tile, panel, row, lane = s[C].tile(*C.op.axis, TILE_ROWS, TILE_COLUMNS)
    s[C].reorder(panel, row_tile, *C.op.reduce_axis, row, lane)
    s[C].unroll(row)
    s[C].vectorize(lane)
    return panel


def tiled(n: int, k: int, m: int) -> te.Kernel:
    """several rows at a time, so that each vector of B is used several times"""
    s, A, B, C = product(n, k, m)
    tile_in_registers(s, C)
    return te.build(s, [A, B, C])


def parallel(n: int, k: int, m: int) -> te.Kernel:
    """a panel of columns for each thread"""
    s, A, B, C = product(n, k, m)
    s[C].parallel(tile_in_registers(s, C))
    return te.build(s, [A, B, C])


def packed(n: int, k: int, m: int) -> te.Kernel:
    """each panel of B copied once into a block with no gaps, which stays in the cache"""
    s, A, B, C = product(n, k, m)
    panel = tile_in_registers(s, C)
    s[C].parallel(panel)
    copy = s.cache_read(B, "local", [C])
    s[copy].compute_at(s[C], panel)
    s[copy].vectorize(copy.op.axis[1])
    return te.build(s, [A, B, C])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use small matrices")
    n, k, m = (50, 37, 70) if parser.parse_args().small else (1024, 1024, 1024)
    numbers = np.random.default_rng(0)
    a, b = numbers.standard_normal((n, k), "float32"), numbers.standard_normal((k, m), "float32")
    c, expected = np.empty((n, m), "float32"), a.astype("float64") @ b
    for step in naive, vectorized, tiled, parallel, packed:
        kernel = step(n, k, m)
        np.testing.assert_allclose(kernel(a, b), expected, atol=1e-3)
        seconds = kernel.benchmark(a, b, c).best
        print(f"{step.__name__:10} {2e-9 * n * k * m / seconds:7.1f} GFLOP/s   {step.__doc__}")
    seconds = min(timeit.repeat(lambda: np.matmul(a, b, c), number=1, repeat=20))
    print(f"{'NumPy':10} {2e-9 * n * k * m / seconds:7.1f} GFLOP/s")


if __name__ == "__main__":
    main()
