"""A tour of the schedule primitives. Each stop prints its loops, and checks that the result is the same."""

import argparse

import numpy as np

import tedsl as te

image = te.placeholder((66, 100), name="image")
blur_x = te.compute((66, 98), lambda y, x: image[y, x] + image[y, x + 1] + image[y, x + 2], name="blur_x")
blur = te.compute((64, 98), lambda y, x: blur_x[y, x] + blur_x[y + 1, x] + blur_x[y + 2, x], name="blur")
y, x = blur.op.axis


def plain(s: te.Schedule) -> None:
    """With no primitives, each stage is computed whole, in the order of its axes."""


def split(s: te.Schedule) -> None:
    """split makes two loops of one. The factor need not divide: the last run is shorter."""
    s[blur].split(x, factor=16)
    s[blur].split(y, nparts=4)


def fuse_and_reorder(s: te.Schedule) -> None:
    """reorder permutes loops, and fuse makes one loop of neighbours."""
    s[blur].reorder(x, y)
    s[blur_x].fuse(*blur_x.op.axis)


def inline(s: te.Schedule) -> None:
    """compute_inline stores nothing, and computes each value of blur_x three times."""
    s[blur_x].compute_inline()


def tile_and_compute_at(s: te.Schedule) -> None:
    """compute_at is between the extremes: each tile computes just the part that it needs, with its halo."""
    _, x_outer, _, _ = s[blur].tile(y, x, 8, 14)
    s[blur_x].compute_at(s[blur], x_outer)


def threads_and_vectors(s: te.Schedule) -> None:
    """parallel, vectorize and unroll say how a loop runs. Only the last vector of a row has a mask."""
    strip, row = s[blur].split(y, 4)
    column, lane = s[blur].split(x, 16)
    s[blur].reorder(strip, column, row, lane)
    s[blur].parallel(strip)
    s[blur].unroll(row)
    s[blur].vectorize(lane)
    s[blur_x].compute_at(s[blur], strip)


def caches(s: te.Schedule) -> None:
    """cache_read copies what a stage reads, and cache_write gives it somewhere else to write."""
    rows = s.cache_read(image, "local", [blur_x])
    s[rows].compute_at(s[blur_x], blur_x.op.axis[0])
    s[blur_x].prefetch(image, blur_x.op.axis[0], 2)
    result = s.cache_write(blur, "local")
    s[result].compute_at(s[blur], y)


STOPS = plain, split, fuse_and_reorder, inline, tile_and_compute_at, threads_and_vectors, caches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="leave out the listings")
    brief = parser.parse_args().small
    pixels = np.random.default_rng(0).integers(0, 256, (66, 100)).astype("float32")
    expected = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3)).sum((2, 3))
    for stop in STOPS:
        s = te.create_schedule(blur.op)
        stop(s)
        print(f"\n# {stop.__doc__}", "" if brief else te.lower(s, [image, blur]), sep="\n")
        np.testing.assert_array_equal(te.build(s, [image, blur])(pixels), expected)

    print("\n# A schedule is a value. Its trace prints as Python, saves as JSON, and replays.")
    print(te.Trace.from_json(s.trace.to_json()).replay(blur).trace)

    print("\n# A primitive that would change the result is refused.")
    s = te.create_schedule([blur_x, blur])
    try:
        s[blur_x].compute_at(s[blur], y)
    except te.ScheduleError as error:
        print(error)


if __name__ == "__main__":
    main()
