"""What a loss costs apart from its arithmetic: a call, starting up, compiling, and memory.

python -m benchmarks.overheads [calls] [start] [compile] [memory]
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import data, losses
from benchmarks.harness import ROOT, Contender, compare, duration, extra_memory, table

_ARRAYS = """
import numpy as np
x, t = np.zeros((4096, 1000), "float32"), np.zeros(4096, "int64")
"""
_FIRST_RESULT = {
    "tedsl": "import tedsl as te\nte.jit(te.value_and_grad(te.nn.softmax_cross_entropy))(x, t)",
    "torch.compile": """
import torch
x = torch.from_numpy(x).requires_grad_()
torch.compile(torch.nn.functional.cross_entropy)(x, torch.from_numpy(t)).backward()
""",
}
_MEMORY_SHAPES = [
    (4096, 1000),
    (40960, 1000),
    (655360, 10),
    (1024, 50257),
    (10240, 50257),
    (80, 21, 256, 256),
]


def prepare(name: str, case: Any) -> Callable[[], Any]:
    return _tiny_call(name) if case == "call" else _first_call(case)


def _tiny_call(name: str) -> Callable[[], Any]:
    """Add two vectors of 16 floats, each tool with its own kind of array."""
    a, b, total = (data.logits((16,), seed) for seed in range(3))
    call: Callable[[], Any]
    if name == "TVM":
        import tvm

        first, second = (tvm.te.placeholder((16,)) for _ in range(2))
        added = tvm.te.compute((16,), lambda i: first[i] + second[i])
        kernel = tvm.compile(tvm.te.create_prim_func([first, second, added]), "llvm").jit()["main"]
        call = functools.partial(kernel, *map(tvm.runtime.from_dlpack, (a, b, total)))
    elif name == "JAX":
        import jax

        jitted, arrays = jax.jit(lambda a, b: a + b), [jax.numpy.asarray(each) for each in (a, b)]
        call = lambda: jitted(*arrays).block_until_ready()  # noqa: E731
    else:
        import tedsl as te

        x, y = te.placeholder((16,)), te.placeholder((16,))
        z = x + y
        built = functools.partial(te.build(te.auto_schedule(z), [x, y, z]), a, b, total)
        call = built if name == "tedsl build" else functools.partial(te.jit(lambda a, b: a + b), a, b)
    result = call()
    np.testing.assert_array_equal(result if name in ("JAX", "tedsl jit") else total, a + b)
    return call


def _first_call(shape: Any) -> Callable[[], Any]:
    """Return a kernel that has not run yet, so that its workspace is still to be touched."""
    import tedsl as te

    x, t = data.logits(shape), data.labels(shape)
    logits, labels = te.placeholder(x.shape), te.placeholder(t.shape, t.dtype)
    loss = te.nn.softmax_cross_entropy(logits, labels)
    outputs = [loss, *te.gradient(loss, [logits])]
    kernel = te.build(te.auto_schedule(outputs), [logits, labels, *outputs])
    return functools.partial(kernel, x, t, data.aligned(()), data.aligned(x.shape))


def calls() -> str:
    names = ("tedsl build", "TVM", "tedsl jit", "JAX")
    (times,) = compare("benchmarks.overheads", {name: Contender(name) for name in names}, ["call"])
    pairs = (("A built kernel", *names[:2]), ("A jitted function", *names[2:]))
    rows = [
        [what, duration(times[ours]), f"{peer}, {duration(times[peer])}", f"{times[ours] / times[peer]:.2f}"]
        for what, ours, peer in pairs
    ]
    return table(["One call", "tedsl", "Peer", "Ratio"], rows)


def _in_new_process(code: str, cache: str) -> float:
    """Return the seconds that ``code`` reports, or else takes, with every cache under ``cache``."""
    script = f"import time\nstart = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    caches = dict.fromkeys(("TEDSL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache)
    caches["TEDSL_RECORDS"] = os.path.join(cache, "records.sqlite")
    finished = subprocess.run(
        [sys.executable, "-c", script], env=environment | caches, cwd=ROOT, check=True, stdout=subprocess.PIPE
    )
    return float(finished.stdout.split()[-1])


def start() -> str:
    cold = {}
    for name, code in _FIRST_RESULT.items():
        with tempfile.TemporaryDirectory() as cache:
            cold[name] = _in_new_process(_ARRAYS + code, cache)
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            [_in_new_process(code, cache) for code in (_ARRAYS + _FIRST_RESULT["tedsl"], "import numpy")]
            for _ in range(10)
        ]
    warm, numpy = map(min, zip(*runs, strict=True))
    rows = [
        [
            "Empty caches",
            duration(cold["tedsl"]),
            f"torch.compile, {duration(cold['torch.compile'])}",
            f"{cold['tedsl'] / cold['torch.compile']:.3f}",
        ],
        ["Warm cache", duration(warm), f"import numpy, {duration(numpy)}", f"{warm / numpy:.2f}"],
    ]
    return table(["Import to first result", "tedsl", "Peer", "Ratio"], rows)


def compile_one_more(tool: str, loss: str) -> float:
    """Compile another loss, and then return the time that ``loss`` takes, from function to machine code."""

    def compiled(loss: str) -> float:
        arrays = losses.inputs(loss, (4096, 1000))
        began = time.perf_counter()
        if tool == "JAX":
            import jax

            jax.jit(jax.value_and_grad(losses.in_jax(loss))).lower(*arrays).compile()
        else:
            import tedsl as te

            te.jit(te.value_and_grad(losses.ours(loss))).program(*arrays).build()
        return time.perf_counter() - began

    compiled("distillation" if loss == "focal" else "focal")
    return compiled(loss)


def compiling() -> str:
    rows = []
    for loss in losses.LOSSES:
        best = {"tedsl": np.inf, "JAX": np.inf}
        for tool in [*best] * 5:
            code = (
                "from benchmarks.overheads import compile_one_more\n"
                f"start = -compile_one_more({tool!r}, {loss!r}) + time.perf_counter()"
            )
            with tempfile.TemporaryDirectory() as cache:
                best[tool] = min(best[tool], _in_new_process(code, cache))
        rows.append([loss, *map(duration, best.values()), f"{best['tedsl'] / best['JAX']:.2f}"])
    return table(["Compiling one more loss", "tedsl", "JAX", "Ratio"], rows)


def memory() -> str:
    rows = []
    for shape in _MEMORY_SHAPES:
        extra = extra_memory("benchmarks.overheads", Contender("tedsl"), shape)
        rows.append([data.named(shape), f"{4 * np.prod(shape) / 1e6:.0f} MB", f"{extra / 1e3:.0f} kB"])
    return table(["Shape", "Logits", "Peak beyond inputs and outputs"], rows)


def main() -> None:
    parts = {"calls": calls, "start": start, "compile": compiling, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(parts))
    for name in parser.parse_args().parts or parts:
        print(
            parts[name]() if name in parts else parser.error(f"unknown part {name!r}"), end="\n\n", flush=True
        )


if __name__ == "__main__":
    main()
