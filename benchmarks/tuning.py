"""What tuning gains over the default schedules, and how near it gets to an exhaustive search.

python -m benchmarks.tuning [workloads] [matmul] [--seconds 60] [--only softmax ...]

The tuner's own figures are not used: each pair of kernels is timed again here, in turns.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tedsl as te
from benchmarks import data, losses
from benchmarks.harness import duration, median_seconds, table
from tedsl import nn, ops

MOST_SLOWDOWN, MOST_OVER_BEST = 1.05, 1.10


def _classified(rows: int, classes: int) -> list[np.ndarray]:
    return [data.logits((rows, classes)), data.labels((rows, classes))]


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [data.logits(shape, seed) for seed, shape in enumerate(shapes)]


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - ops.mean(x, 1, keepdims=True)
    return centred * ops.rsqrt(ops.mean(centred * centred, 1, keepdims=True) + 1e-5) * weight + bias


def _attention(q: Any, k: Any, v: Any) -> Any:
    visible = ops.arange(q.shape[1])[:, None] >= ops.arange(q.shape[1])
    return ops.softmax(ops.where(visible, q @ k.swapaxes(-1, -2) / 8, -np.inf), -1) @ v


def _with_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The last of the arguments weighs the result."""
    return te.value_and_grad(lambda *arrays: (function(*arrays[:-1]) * arrays[-1]).sum(), tuple(range(count)))


_CROSS_ENTROPY = te.value_and_grad(nn.softmax_cross_entropy)
WORKLOADS: dict[str, tuple[Callable[..., Any], Callable[[], list[np.ndarray]]]] = {
    "cross_entropy": (_CROSS_ENTROPY, lambda: _classified(4096, 1000)),
    "cross_entropy_vocabulary": (_CROSS_ENTROPY, lambda: _classified(256, 32000)),
    "cross_entropy_narrow": (_CROSS_ENTROPY, lambda: _classified(65536, 10)),
    "focal": (te.value_and_grad(losses.ours("focal")), lambda: _classified(1024, 1000)),
    "distillation": (te.value_and_grad(losses.ours("distillation")), lambda: _normal(*[(512, 4096)] * 2)),
    "softmax": (ops.softmax, lambda: _normal((2048, 512))),
    "layer_norm": (_layer_norm, lambda: _normal((4096, 768), (768,), (768,))),
    "column_sums": (lambda x: ops.sum(x, 0), lambda: _normal((4096, 1024))),
    "transpose": (lambda x: x.T, lambda: _normal((2000, 1000))),
    "matmul": (ops.matmul, lambda: _normal((512, 512), (512, 512))),
    "convolution": (
        _with_gradients(lambda x, w: nn.conv2d(x, w, padding=1), 2),
        lambda: _normal((4, 512, 7, 7), (512, 512, 3, 3), (4, 512, 7, 7)),
    ),
    "attention": (_with_gradients(_attention, 3), lambda: _normal(*[(8, 2048, 64)] * 4)),
}

MATMUL_SHAPES = (192, 256), (256, 256)
MATMUL_KNOBS = {
    "rows": (1, 2, 3, 4, 6, 8),
    "vectors": (1, 2, 4),
    "depth": (256, 128, 64, 32),
    "block_rows": (192, 96, 48, 24),
    "panel_first": (False, True),
    "pack": (False, True),
}


@te.template
def matmul(knobs: te.Knobs, a: te.Tensor, b: te.Tensor) -> Any:
    """A tile in registers, blocks of rows for the threads, and B packed or not. It starts plain."""
    rows, vectors, depth, block_rows, panel_first, pack = (knobs.pick(*each) for each in MATMUL_KNOBS.items())
    k = te.reduce_axis((0, a.shape[1]), "k")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")
    s = te.create_schedule(c)
    block, inside = s[c].split(c.op.axis[0], block_rows)
    tile, panel, row, lane = s[c].tile(inside, c.op.axis[1], rows, vectors * knobs.target.vector_bytes // 4)
    piece, step = s[c].split(k, depth)
    s[c].reorder(block, piece, *((panel, tile) if panel_first else (tile, panel)), step, row, lane)
    s[c].parallel(block)
    s[c].unroll(row)
    s[c].vectorize(lane)
    if pack:
        packed = s.cache_read(b, "local", [c])
        s[packed].compute_at(s[c], panel if panel_first else piece)
        s[packed].vectorize(s[packed].split(packed.op.axis[1], knobs.target.vector_bytes // 4)[1])
    return s


def in_turns(kernels: Sequence[te.Kernel], arrays: Sequence[np.ndarray], rounds: int) -> list[float]:
    """Return each kernel's time: the first's median, scaled by its median ratio to the first in a round."""
    calls = [functools.partial(kernel, *arrays) for kernel in kernels]
    times = [[median_seconds(call, 0.02) for call in calls] for _ in range(rounds)]
    first = statistics.median(each[0] for each in times)
    return [first * statistics.median(each[at] / each[0] for each in times) for at in range(len(calls))]


def run_workloads(names: Sequence[str], seconds: float) -> bool:
    rows, worst = [], 0.0
    for name in names:
        function, make = WORKLOADS[name]
        arrays = make()
        result = te.tune(function, *arrays, seconds=seconds)
        print(f"  {name}: {result!r}", file=sys.stderr)
        program = te.jit(function).program(*arrays)
        default, tuned = in_turns([program.build({}), program.build()], arrays, 41)
        worst = max(worst, tuned / default)
        shapes = ", ".join(data.named(each.shape) for each in arrays)
        kept = "default" if result.speedup == 1 else "tuned"
        times = duration(default), duration(tuned), f"{default / tuned:.2f}x"
        rows.append([name, shapes, len(result.trials), kept, *times])
    print(table(["Workload", "Arrays", "Trials", "Kept", "Default", "After tuning", "Speed-up"], rows))
    print(f"\nAt worst, {worst:.3f} of the default's time (the target is {MOST_SLOWDOWN}).\n")
    return worst <= MOST_SLOWDOWN


def run_matmul(seconds: float, every: int) -> bool:
    arrays = _normal(*MATMUL_SHAPES)
    result = te.tune(matmul, *arrays, seconds=seconds)
    expected = arrays[0].astype("float64") @ arrays[1]

    start, timed = time.monotonic(), []
    for values in list(itertools.product(*MATMUL_KNOBS.values()))[::every]:
        choices = dict(zip(MATMUL_KNOBS, values, strict=True))
        kernel = matmul.build(choices, *arrays)
        assert np.abs(kernel(*arrays) - expected).max() < 1e-2, choices
        timed.append((kernel.benchmark(*arrays, seconds=0.008).best, choices, kernel))
    leaders = sorted(timed, key=lambda each: each[0])[:24]
    again = in_turns([kernel for _, _, kernel in leaders], arrays, 9)
    _, best_choices, best_kernel = leaders[again.index(min(again))]
    exhaustive_seconds = time.monotonic() - start

    best, tuned, default = in_turns([best_kernel, result.kernel, matmul.build({}, *arrays)], arrays, 41)
    near = sum(each <= MOST_OVER_BEST * leaders[0][0] for each, _, _ in timed)
    searches = [
        ("None", 1, 0, default, {}),
        ("`te.tune`", len(result.trials), seconds, tuned, result.choices),
        (
            "Exhaustive" if every == 1 else f"One in {every}",
            len(timed),
            exhaustive_seconds,
            best,
            best_choices,
        ),
    ]
    rows = [
        [name, count, f"{spent:.0f} s", duration(call), f"{call / best:.2f}x", _spelled(choices)]
        for name, count, spent, call, choices in searches
    ]
    print(table(["Search", "Variants timed", "Took", "A call", "Over the best", "Choices"], rows))
    print(f"\n{near} of {len(timed)} variants were within {MOST_OVER_BEST} of the best (the tuner's target).")
    return tuned <= MOST_OVER_BEST * best


def _spelled(choices: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in choices.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="workloads|matmul", help="both, if neither is named")
    parser.add_argument("--seconds", type=float, default=60, help="the tuner's budget for each kernel")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--every", type=int, default=1, help="for a quick try, time one matmul in so many")
    options = parser.parse_args()
    parts = options.parts or ["workloads", "matmul"]
    if not set(parts) <= {"workloads", "matmul"}:
        parser.error("the parts are workloads and matmul")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEDSL_CACHE_DIR"], os.environ["TEDSL_RECORDS"] = folder, f"{folder}/records.sqlite"
        met = "workloads" not in parts or run_workloads(options.only, options.seconds)
        met &= "matmul" not in parts or run_matmul(options.seconds, options.every)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
