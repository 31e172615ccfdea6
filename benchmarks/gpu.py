"""Softmax cross-entropy with its gradient on a GPU, against PyTorch, ``torch.compile`` and a device copy.

python -m benchmarks.gpu [--shapes 4096x1000 ...] [--dtype bfloat16] [--peak TERABYTES_A_SECOND]

With ``--rehearse`` it needs no GPU: it checks the same steps on CPU tensors, with tedsl's kernel in the
emulator, and prints no times.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import data
from benchmarks.harness import Contender, compare, duration, table

SHAPES = [(65536, 1000), (16384, 32000), (8192, 50257), (4096, 128256), (2048, 262144)]
NAMES = ("tedsl", "PyTorch", "torch.compile", "copy")
_CALLS = 20
"""Queued before each wait, so that the wait's own cost is small."""
_CHECKED_ELEMENTS = 2**24


def prepare(name: str, case: Sequence[Any]) -> Callable[[], Any]:
    import torch

    (rows, classes), dtype, device = case
    torch.manual_seed(0)
    logits = (3 * torch.randn(rows, classes, device=device)).to(getattr(torch, dtype))
    labels = torch.randint(classes, (rows,), device=device)
    step = _step(name, logits, labels)
    if name != "copy":
        _check(step(), logits, labels)

    def batch() -> None:
        for _ in range(_CALLS):
            step()
        torch.cuda.synchronize()

    return batch


def _step(name: str, logits: Any, labels: Any) -> Callable[[], Any]:
    import torch

    if name == "copy":
        target = torch.empty_like(logits)
        return lambda: target.copy_(logits)
    if name == "tedsl":
        import tedsl as te

        step = te.value_and_grad(te.nn.softmax_cross_entropy)
        jitted = te.jit(step, target="cuda" if logits.is_cuda else "cuda -emulate")
        return lambda: jitted(logits, labels)
    function: Any = torch.nn.functional.cross_entropy
    function = torch.compile(function, dynamic=False) if name == "torch.compile" else function
    leaf = logits.detach().requires_grad_()
    return lambda: (loss := function(leaf, labels), *torch.autograd.grad(loss, leaf))


def _check(result: Any, logits: Any, labels: Any) -> None:
    """Compare the loss and the whole gradient with float64, some rows at a time."""
    import torch

    # A peer that keeps log-probabilities in a half type is this far out.
    tolerance = 1e-3 if logits.dtype == torch.float32 else 0.15
    rows, total = max(_CHECKED_ELEMENTS // logits.shape[1], 1), 0.0
    for x, t, found in zip(*(each.split(rows) for each in (logits, labels, result[1])), strict=True):
        expected = x.double().softmax(1)
        picked = torch.arange(len(t), device=t.device), t
        total -= expected[picked].log().sum().item()
        expected[picked] -= 1
        torch.testing.assert_close(
            found.double() * len(labels), expected, rtol=tolerance, atol=tolerance / 1000
        )
    assert math.isclose(result[0].item(), total / len(labels), rel_tol=tolerance), "wrong loss"


def report(shapes: Sequence[Sequence[int]], times: Sequence[dict[str, float]], size: int, peak: float) -> str:
    """``size`` is the bytes of an element. A bandwidth counts one read of the logits and one write."""
    rows = []
    for shape, batches in zip(shapes, times, strict=True):
        seconds = {name: batches[name] / _CALLS for name in NAMES}
        bandwidth = 2 * size * math.prod(shape) / seconds["tedsl"] / 1e12
        ratios = [f"{seconds[name] / seconds['tedsl']:.2f}" for name in NAMES[1:]]
        rows.append(
            [
                data.named(shape),
                duration(seconds["tedsl"]),
                f"{bandwidth:.2f}",
                f"{bandwidth / peak:.0%}",
                *ratios,
            ]
        )
    return table(["Shape", "tedsl", "TB/s", "Of peak", *(f"{name} / tedsl" for name in NAMES[1:])], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", type=data.parse_shape)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument(
        "--peak", type=float, default=3.35, help="the card's bandwidth; an H100 SXM's by default"
    )
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="what to rehearse")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    if options.rehearse:
        for shape in options.shapes or [(8, 1001)]:
            for name in options.only:
                prepare(name, (shape, options.dtype, "cpu"))
                print(f"{name} is ready for {data.named(shape)}")
        return
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU; --rehearse checks the steps without one")
    shapes = options.shapes or SHAPES
    cases = [(shape, options.dtype, "cuda") for shape in shapes]
    times = compare("benchmarks.gpu", {name: Contender(name) for name in NAMES}, cases, seconds=0.3)
    print(f"{torch.cuda.get_device_name()}, {options.dtype}, PyTorch {torch.__version__}\n")
    print(report(shapes, times, getattr(torch, options.dtype).itemsize, options.peak))


if __name__ == "__main__":
    main()
