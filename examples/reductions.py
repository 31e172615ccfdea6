"""Schedule reductions for the CPU and for a GPU. Without --gpu, the CUDA kernels run in the emulator."""

import argparse

import numpy as np

import tedsl as te

rows, columns = te.var("rows"), te.var("columns")
A = te.placeholder((rows, columns), name="A")
k = te.reduce_axis((0, columns), name="k")
sums = te.compute((rows,), lambda i: te.sum(A[i, k], axis=k), name="sums")


def first_greatest(a: tuple[te.Expr, ...], b: tuple[te.Expr, ...]) -> tuple[te.Expr, ...]:
    """Combine two (position, value) pairs. Ties go to the lower position, so the order does not matter."""
    keep = (a[1] > b[1]) | ((a[1] == b[1]) & (a[0] < b[0]))
    return te.if_then_else(keep, a[0], b[0]), te.if_then_else(keep, a[1], b[1])


argmax = te.comm_reducer(first_greatest, lambda index, value: (te.max_value(index), te.min_value(value)))
best, _ = te.compute((rows,), lambda i: argmax((k, A[i, k]), axis=k), name="best")


def rows_on_threads(s: te.Schedule, out: te.Tensor) -> None:
    """CPU: a row a thread. Each lane of a vector keeps a partial result, and they combine at the end."""
    s[out].parallel(out.op.axis[0])
    s[out].vectorize(s[out].split(k, 32)[1])


def one_row_on_all_threads(s: te.Schedule, out: te.Tensor) -> None:
    """CPU, for a few long rows: threads may not share a reduction, so rfactor gives each a part of it."""
    piece, _ = s[out].split(k, nparts=8)
    partial = s.rfactor(out, piece)
    stage = s[partial[0] if isinstance(partial, tuple) else partial]
    stage.parallel(stage.op.axis[0])
    stage.vectorize(stage.op.reduce_axis[0])


def row_per_gpu_thread(s: te.Schedule, out: te.Tensor) -> None:
    """GPU: a row a thread. Simple, but neighbouring threads read far apart."""
    block, thread = s[out].split(out.op.axis[0], 64)
    s[out].bind(block, te.thread_axis("blockIdx.x"))
    s[out].bind(thread, te.thread_axis("threadIdx.x"))


def row_per_gpu_block(s: te.Schedule, out: te.Tensor) -> None:
    """GPU: a row a block. Its threads read side by side, and combine their results with shuffles."""
    _, thread = s[out].split(k, 128)
    s[out].bind(out.op.axis[0], te.thread_axis("blockIdx.x"))
    s[out].bind(thread, te.thread_axis("threadIdx.x"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a tiny array, and leave out the listings")
    parser.add_argument("--gpu", action="store_true", help="run the CUDA kernels on a GPU")
    options = parser.parse_args()
    gpu = "cuda" if options.gpu else "cuda -emulate"
    data = np.random.default_rng(0).integers(-99, 99, (5, 300) if options.small else (200, 5000))
    for apply, target in (
        (rows_on_threads, "llvm"),
        (one_row_on_all_threads, "llvm"),
        (row_per_gpu_thread, gpu),
        (row_per_gpu_block, gpu),
    ):
        print(f"\n# {apply.__doc__}")
        for out, expected in (sums, data.sum(1)), (best, data.argmax(1)):
            s = te.create_schedule(out.op)
            apply(s, out)
            kernel = te.build(s, [A, out], target=target)
            np.testing.assert_array_equal(kernel(data.astype("float32")), expected)
            if out is sums and not options.small:
                print(te.lower(s, [A, out], target=target))
        print("The sums and the argmax agree with NumPy.")


if __name__ == "__main__":
    main()
