"""Hunt for slow kernels: time random formulas, with no schedule, beside eager PyTorch and JAX.

python -m benchmarks.cliffs [--seeds 200] [--first 0]
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases.random_formulas import Formula, draw
from benchmarks.formulas import Case, check, our_step, their_step
from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, table

PEERS = ("PyTorch", "JAX")
CONTENDERS = {"tedsl": Contender("tedsl")} | {name: Contender(name, HUGE_PAGES) for name in PEERS}
CLIFF = 1.5
"""Times the better peer's time."""
_PERCENTILES = (0, 10, 25, 50, 75, 90, 100)


def step_of(name: str, formula: Formula, dtype: str = "float32") -> Callable[[], Any]:
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, "float32").astype(dtype) for shape in formula.shapes]
    if name == "JAX":
        import jax

        function = functools.partial(formula.function, jax.numpy)
        step = jax.jit(
            jax.value_and_grad(function, formula.differentiated) if formula.differentiated else function
        )
        on_device = [jax.numpy.asarray(array) for array in arrays]
        return lambda: jax.block_until_ready(step(*on_device))
    import torch

    from tedsl import ops

    def theirs(*tensors: Any) -> Any:
        return formula.function(torch, *tensors).contiguous()

    tensors = [torch.from_numpy(array) for array in arrays]
    case = Case(functools.partial(formula.function, ops), theirs, tensors, formula.differentiated)
    return our_step(case) if name == "tedsl" else their_step(case)


def reference(formula: Formula) -> Any:
    return step_of("PyTorch", formula, "float64")()


def prepare(name: str, seed: int) -> Callable[[], Any]:
    step = step_of(name, draw(seed))
    found = step()
    if name == "tedsl":
        # Rounding can give a row's maximum, and so its whole gradient, to another element.
        tolerance = 0.1 if draw(seed).text.startswith("grad max") else 0.01
        peer = step_of("PyTorch", draw(seed))()
        try:
            check(found, peer, None, tolerance)
        except AssertionError:  # The slow reference shows whether the formula cancels.
            check(found, reference(draw(seed)), peer, tolerance)
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--worst", type=int, default=8, help="how many formulas to list")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    results = dict(zip(seeds, compare("benchmarks.cliffs", CONTENDERS, seeds, 3, 0.03), strict=True))
    ratios = {seed: times["tedsl"] / min(times[name] for name in PEERS) for seed, times in results.items()}
    rows = [
        [
            f"{seed}: {draw(seed).text}",
            *(duration(results[seed][name]) for name in CONTENDERS),
            f"{ratios[seed]:.2f}",
        ]
        for seed in sorted(ratios, key=ratios.__getitem__, reverse=True)[: options.worst]
    ]
    print(table(["Formula", *CONTENDERS, "Our time over the better"], rows), end="\n\n")
    values = list(ratios.values())
    figures = [f"{each:.2f}" for each in np.percentile(values, _PERCENTILES)]
    print(table(["Percentile", *map(str, _PERCENTILES)], [["Our time over the better", *figures]]))
    cliffs = sum(ratio > CLIFF for ratio in values)
    print(
        f"\nGeometric mean: {statistics.geometric_mean(values):.2f}. Over {CLIFF}: {cliffs} of {len(values)}."
    )


if __name__ == "__main__":
    main()
