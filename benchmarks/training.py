"""What a training step spends its time in: the loss through autograd, the fused output layer, and matmul.

python -m benchmarks.training [--only autograd jax linear trainer matmul] [--rounds 3]

`trainer` downloads distilbert/distilgpt2, and needs transformers, accelerate and some 8 GB of memory.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import multiprocessing
import pydoc_data.topics
import resource
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.cross_entropy import check_loss
from benchmarks.harness import HUGE_PAGES, Contender, compare, duration, peak_growth, table

AUTOGRAD = {
    "tedsl.torch": Contender("tedsl.torch"),
    "PyTorch": Contender("PyTorch"),
    "PyTorch, huge pages": Contender("PyTorch", HUGE_PAGES),
}
JAX = {name: Contender(name) for name in ("tedsl.jax", "jax.numpy")}
LINEAR = ("tedsl.torch", "PyTorch", "PyTorch, chunked")
MODEL = "distilbert/distilgpt2"
MATMUL = {name: Contender(name) for name in ("NumPy", "auto_schedule", "examples/matmul.py")}
PRODUCTS = [
    ("a @ b", 1024, 1024, 1024),
    ("a @ b", 1000, 777, 1234),
    ("a @ b.T", 1000, 777, 1234),
    ("a.T @ b", 1000, 777, 1234),
]


def prepare(name: str, case: Sequence[Any]) -> Callable[[], Any] | None:
    if name in JAX:
        return _jax(name, case)
    return _matmul(name, *case) if name in MATMUL else _autograd(name, case)


def _library(name: str) -> Any:
    import torch

    if name.startswith("PyTorch"):
        return torch.nn.functional
    import tedsl.torch

    return tedsl.torch


def _autograd(name: str, shape: Sequence[int]) -> Callable[[], Any]:
    import torch

    x, t = data.logits(shape), data.labels(shape)
    logits, labels = torch.from_numpy(x).requires_grad_(), torch.from_numpy(t)
    cross_entropy = _library(name).cross_entropy

    def step() -> Any:
        logits.grad = None
        loss = cross_entropy(logits, labels)
        loss.backward()
        return loss

    check_loss((step().detach(), logits.grad), x, t)
    return step


def _jax(name: str, shape: Sequence[int]) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    import tedsl.jax

    def plain(logits: jax.Array, labels: jax.Array) -> jax.Array:
        picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return (jax.nn.logsumexp(logits, 1) - picked).mean()

    loss = plain if name == "jax.numpy" else tedsl.jax.op(tedsl.nn.softmax_cross_entropy)
    x, t = data.logits(shape), data.labels(shape)
    step = functools.partial(jax.jit(jax.value_and_grad(loss)), jnp.asarray(x), jnp.asarray(t, "int32"))
    check_loss(tuple(map(np.asarray, step())), x, t)
    return lambda: jax.block_until_ready(step())


def _matmul(name: str, form: str, rows: int, depth: int, columns: int) -> Callable[[], Any] | None:
    flips = "a.T" in form, "b.T" in form
    a, b = (
        data.logits(shape[::-1] if flip else shape, seed)
        for seed, (shape, flip) in enumerate(zip([(rows, depth), (depth, columns)], flips, strict=True))
    )

    def operands(*arrays: Any) -> list[Any]:
        return [array.T if flip else array for array, flip in zip(arrays, flips, strict=True)]

    result = data.aligned((rows, columns))
    step = functools.partial(np.matmul, *operands(a, b), out=result)
    if name == "examples/matmul.py":
        from examples.matmul import packed

        if any(flips):
            return None
        step = functools.partial(packed(rows, depth, columns), a, b, result)
    elif name == "auto_schedule":
        import tedsl as te

        inputs = [te.placeholder(each.shape) for each in (a, b)]
        product = te.ops.matmul(*operands(*inputs))
        step = functools.partial(te.build(te.auto_schedule([product]), [*inputs, product]), a, b, result)
    step()
    np.testing.assert_allclose(result, np.matmul(*operands(a, b), dtype="float64"), atol=1e-2)
    return step


def _linear(name: str, shape: Sequence[int], calls: int) -> tuple[float, int]:
    """Return the best time, and the first call's peak memory beyond its inputs and gradients.

    Only a first call shows all the memory: later ones reuse what tedsl and malloc have kept.
    """
    import torch

    options = {"options": torch.nn.LinearCrossEntropyOptions()} if name.endswith("chunked") else {}
    function = functools.partial(_library(name).linear_cross_entropy, **options)
    results: list[Any] = []
    seconds: list[float] = []

    def inputs(rows: int, width: int, classes: int) -> tuple[np.ndarray, ...]:
        weight = data.logits((classes, width), 1)
        weight /= 3 * width**0.5
        return data.logits((rows, width)), weight, data.labels((rows, classes))

    def step(arrays: Sequence[np.ndarray]) -> None:
        results.clear()
        hidden, weight, labels = map(torch.from_numpy, arrays)
        start = time.perf_counter()
        loss = function(hidden.requires_grad_(), weight.requires_grad_(), labels)
        loss.backward()
        seconds.append(time.perf_counter() - start)
        results.extend(each.numpy() for each in (loss.detach(), hidden.grad, weight.grad))

    step(inputs(64, 64, 256))  # Loads the libraries and starts their threads.
    seconds.clear()
    arrays = inputs(*shape)
    memory = peak_growth(lambda: step(arrays)) - arrays[0].nbytes - arrays[1].nbytes
    _check_linear(results, *arrays)
    for _ in range(calls - 1):
        step(arrays)
    return min(seconds), memory


def _check_linear(
    results: Sequence[np.ndarray], hidden: np.ndarray, weight: np.ndarray, t: np.ndarray
) -> None:
    """Compare the loss, and every 61st row of each gradient, with NumPy's."""
    total, weight_gradient = 0.0, np.zeros(weight[::61].shape)
    for start in range(0, len(t), 244):
        rows, labels = hidden[start : start + 244], t[start : start + 244]
        slopes = np.exp(rows @ weight.T)
        slopes /= slopes.sum(1, keepdims=True)
        picked = np.arange(len(rows)), labels
        total -= np.log(slopes[picked]).sum(dtype="float64")
        slopes[picked] -= 1
        np.testing.assert_allclose(
            results[1][start : start + 244 : 61] * len(t), slopes[::61] @ weight, atol=1e-4
        )
        weight_gradient += slopes[:, ::61].T @ rows
    np.testing.assert_allclose(results[0], total / len(t), rtol=1e-5)
    np.testing.assert_allclose(results[2][::61] * len(t), weight_gradient, rtol=1e-3, atol=1e-3)


def _trainer(is_patched: bool, tokens: int) -> tuple[list[float], float, int, int]:
    """Return a loss curve, then one long step's time, its peak memory, and the size of its logits."""
    import torch
    import transformers

    import tedsl.torch

    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model = tedsl.torch.patch(model) if is_patched else model
    words = " ".join(pydoc_data.topics.topics.values()).split()[: max(tokens, 2048)]
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(words))["input_ids"])

    def train(steps: int, accumulated: int, batch: int, length: int) -> list[float]:
        rows = text[: steps * accumulated * batch * length].view(-1, length)
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=steps,
                gradient_accumulation_steps=accumulated,
                per_device_train_batch_size=batch,
                logging_steps=1,
                save_strategy="no",
                use_cpu=True,
                disable_tqdm=True,
            )
            samples = [{"input_ids": row, "labels": row} for row in rows]
            trainer = transformers.Trainer(model, arguments, train_dataset=samples)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return [each["loss"] for each in trainer.state.log_history if "loss" in each]

    curve, length = train(6, 2, 1, 32), min(tokens, 256)
    start = time.perf_counter()
    train(1, 1, tokens // length, length)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return curve, time.perf_counter() - start, peak, 4 * (tokens // length) * length * model.config.vocab_size


def _in_processes(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    """Give each call a fresh process, and so a peak of its own."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return list(pool.map(function, arguments))


def trainer_table(tokens: int) -> str:
    plain, patched = runs = _in_processes(functools.partial(_trainer, tokens=tokens), [False, True])
    gap = max(abs(a - b) for a, b in zip(plain[0], patched[0], strict=True))
    if not gap < 1e-3:
        raise SystemExit(f"the loss curves differ: {plain[0]} and {patched[0]}")
    rows = [
        [name, duration(seconds), f"{peak / 1e6:,.0f} MB"]
        for name, (_, seconds, peak, _) in zip(("Unpatched", "Patched"), runs, strict=True)
    ]
    return (
        f"One step of {MODEL} under Trainer on {tokens:,} tokens, with any compiling:\n\n"
        f"{table(['Model', 'Time', 'Peak memory of the process'], rows)}\n\n"
        f"The saving is {(plain[2] - patched[2]) / plain[3]:.1f} times the logits' {plain[3] / 1e6:,.0f} MB. "
        f"Over {len(plain[0])} steps with gradient accumulation, the losses differ by at most {gap:.1e}.\n"
    )


def loss_table(title: str, contenders: Mapping[str, Contender], rounds: int) -> str:
    shapes = [(8, 10), (64, 100), (256, 1000), (1024, 50257)]
    ours, *others = contenders
    rows = [
        [data.named(shape), duration(times[ours]), *(f"{times[each] / times[ours]:.1f}" for each in others)]
        for shape, times in zip(
            shapes, compare("benchmarks.training", contenders, shapes, rounds), strict=True
        )
    ]
    title += "; the other columns are multiples of tedsl's time:"
    return f"{title}\n\n{table(['Shape', *contenders], rows)}\n"


def linear_table(shape: Sequence[int], calls: int) -> str:
    results = _in_processes(functools.partial(_linear, shape=shape, calls=calls), LINEAR)
    rows = [
        [name, duration(seconds), f"{seconds / results[0][0]:.2f}", f"{memory / 1e6:,.0f} MB"]
        for name, (seconds, memory) in zip(LINEAR, results, strict=True)
    ]
    header = ["Implementation", "Time", "Multiple of tedsl's", "Memory beyond inputs and gradients"]
    return f"linear_cross_entropy and backward at {data.named(shape)}:\n\n{table(header, rows)}\n"


def matmul_table(rounds: int) -> str:
    rows = [
        [
            f"`{form}`",
            data.named(sizes),
            duration(times["NumPy"]),
            *(f"{times['NumPy'] / times[name]:.0%}" if name in times else "" for name in list(MATMUL)[1:]),
        ]
        for (form, *sizes), times in zip(
            PRODUCTS, compare("benchmarks.training", MATMUL, PRODUCTS, rounds), strict=True
        )
    ]
    header = ["Product", "Rows x depth x columns", *MATMUL]
    return f"Matrix products in float32, with tedsl's speed as a share of NumPy's:\n\n{table(header, rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("autograd", "jax", "linear", "trainer", "matmul"))
    parser.add_argument("--linear", type=data.parse_shape, default=(4096, 768, 50257), metavar="NxDxC")
    parser.add_argument("--tokens", type=int, default=4096, help="in the trainer's long step")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tables = {
        "autograd": functools.partial(loss_table, "cross_entropy and backward", AUTOGRAD),
        "jax": functools.partial(loss_table, "Cross-entropy and its gradient inside jax.jit", JAX),
        "linear": functools.partial(linear_table, options.linear),
        "trainer": lambda _: trainer_table(options.tokens),
        "matmul": matmul_table,
    }
    for name in options.only or tables:
        print(tables[name](options.rounds), flush=True)


if __name__ == "__main__":
    main()
