"""Tune a loss with no template, and then a matrix product with knobs of our own.

The winners are recorded, so a second run goes on where this one stops, and jit uses them from now on.
"""

import argparse

import numpy as np

import tedsl as te


def z_loss(logits: te.Tensor, labels: te.Tensor) -> te.Tensor:
    total = te.ops.logsumexp(logits, 1)
    picked = te.compute(labels.shape, lambda i: logits[i, labels[i]])
    return te.ops.mean(total - picked + 1e-4 * total**2)


@te.template
def matmul(knobs: te.Knobs, a: te.Tensor, b: te.Tensor) -> te.Schedule:
    k = te.reduce_axis((0, a.shape[1]), "k")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")
    s = te.create_schedule(c)

    rows, vectors = knobs.pick("rows", [1, 2, 4, 6, 8, 12]), knobs.pick("vectors", [1, 2, 4])
    knobs.require(rows * vectors < knobs.target.vector_registers, "the tile must fit in the registers")
    tile, panel, row, lane = s[c].tile(*c.op.axis, rows, vectors * knobs.target.vector_bytes // 4)
    s[c].reorder(panel, tile, k, row, lane)
    s[c].unroll(row)
    s[c].vectorize(lane)
    if knobs.flag("parallel"):
        s[c].parallel(panel)
    if knobs.flag("pack"):
        packed = s.cache_read(b, "local", [c])
        s[packed].compute_at(s[c], panel)
        s[packed].vectorize(packed.op.axis[1])
    return s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="small arrays and a few trials")
    parser.add_argument("--plot", metavar="FILE", help="plot the matrix product's trials in this .png")
    options = parser.parse_args()
    size, budget = (64, {"trials": 2, "seconds": 2}) if options.small else (768, {"seconds": 15})
    generator = np.random.default_rng(0)

    logits = generator.standard_normal((4 * size, size), dtype="float32")
    labels = generator.integers(0, size, 4 * size)
    step = te.jit(te.value_and_grad(z_loss))
    tuning = te.tune(step, logits, labels, **budget)
    print(tuning.summary(), tuning.table(), sep="\n\n")
    loss, _ = step(logits, labels)
    print(f"\nloss {loss:.4f}, from the winning schedule\n")

    a, b = generator.standard_normal((2, size, size), dtype="float32")
    tuning = te.tune(matmul, a, b, **budget)
    print(tuning)
    np.testing.assert_allclose(matmul(a, b), a @ b, atol=1e-3)
    if options.plot:
        tuning.plot(options.plot)


if __name__ == "__main__":
    main()
