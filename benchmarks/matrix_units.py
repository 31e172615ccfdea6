"""Products on each matrix unit that this CPU has, against PyTorch limited to the same unit.

python -m benchmarks.matrix_units [--units amx.bfloat16 ...] [--size 2048] [--loss]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, table

_MODULE = "benchmarks.matrix_units"
PEER_LIMITS = {
    "amx.bfloat16": "AVX512_CORE_AMX",
    "amx.int8": "AVX512_CORE_AMX",
    "avx512.bfloat16": "AVX512_CORE_BF16",
    "avx512.int8": "AVX512_CORE_VNNI",
    "avx.int8": "AVX2_VNNI",
}
LAYOUTS = {"a @ b": lambda a, b: (a, b), "a @ b.T": lambda a, b: (a, b.T), "a.T @ b": lambda a, b: (a.T, b)}
LOSS = "linear_cross_entropy"
_TOKENS, _WIDTH, _CLASSES = 2048, 1024, 32000


def _inputs(kind: str, form: str, size: int) -> list[np.ndarray]:
    numbers = np.random.default_rng(0)
    if kind == "int8":
        return [numbers.integers(-128, 128, (size, size), np.int8) for _ in range(2)]
    shapes = [(_TOKENS, _WIDTH), (_CLASSES, _WIDTH)] if form == LOSS else [(size, size)] * 2
    arrays = [(numbers.standard_normal(each, np.float32) / 4).astype(ml_dtypes.bfloat16) for each in shapes]
    return [*arrays, numbers.integers(0, _CLASSES, _TOKENS)] if form == LOSS else arrays


def prepare(name: str, case: list[Any]) -> Callable[[], Any]:
    unit, form, size = case
    kind = unit.partition(".")[2]
    arrays = _inputs(kind, form, size)
    return _with_torch(form, arrays) if name == "PyTorch" else _with_tedsl(unit, kind, form, arrays)


def _with_tedsl(unit: str, kind: str, form: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    import tedsl as te
    from tedsl.schedules.templates import apply_template
    from tedsl.target import parse_target

    inputs = [te.placeholder(each.shape, each.dtype.name) for each in arrays]
    if form == LOSS:
        loss = te.nn.linear_cross_entropy(*inputs)
        outputs = [loss, *te.gradient(loss, inputs[:2])]
    else:
        a, b = LAYOUTS[form](*(each.astype("int32") if kind == "int8" else each for each in inputs))
        outputs = [a @ b]
    target = parse_target("llvm -mattr=-avx512f" if unit.startswith("avx.") else "llvm")
    schedule = apply_template(outputs, target, choices={f"{kind}_unit": unit})
    if unit not in str(schedule.trace):
        raise RuntimeError(f"{form} does not use {unit}")
    kernel = te.build(schedule, [*inputs, *outputs], target=target)
    return lambda: kernel(*arrays)


def _with_torch(form: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    import torch

    tensors = [
        torch.from_numpy(each.view(np.int16)).view(torch.bfloat16)
        if each.dtype == ml_dtypes.bfloat16
        else torch.from_numpy(each)
        for each in arrays
    ]
    if form != LOSS:
        a, b = LAYOUTS[form](*tensors)
        return lambda: torch._int_mm(a, b) if a.dtype == torch.int8 else a @ b
    x, w = (each.requires_grad_() for each in tensors[:2])
    return lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(x @ w.T, tensors[2]), (x, w))


def main() -> None:
    from tedsl.schedules.intrinsics import INTRINSICS
    from tedsl.target import parse_target

    present = [name for name in PEER_LIMITS if INTRINSICS[name].runs_on(parse_target("llvm"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", nargs="+", choices=present, default=present)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--loss", action="store_true", help=f"also time {LOSS} with its gradients, on AMX")
    options = parser.parse_args()
    rows = []
    for unit in options.units:
        peer = Contender("PyTorch", {**HUGE_PAGES, "ONEDNN_MAX_CPU_ISA": PEER_LIMITS[unit]})
        forms = [*LAYOUTS, *[LOSS] * options.loss] if unit == "amx.bfloat16" else ["a @ b"]
        cases = [[unit, form, options.size] for form in forms]
        results = compare(_MODULE, {"tedsl": Contender("tedsl"), "PyTorch": peer}, cases)
        for form, times in zip(forms, results, strict=True):
            ours, theirs = times["tedsl"], times["PyTorch"]
            rows.append([f"`{unit}`", f"`{form}`", duration(ours), duration(theirs), f"{theirs / ours:.0%}"])
    print(table(["Unit", "Product", "tedsl", "PyTorch", "Of PyTorch's speed"], rows))


if __name__ == "__main__":
    main()
