"""Fine-tune distilgpt2 with PyTorch's loss, with tedsl's, and with tedsl's fused output layer and loss.

pip install torch transformers
python examples/finetune.py [--steps 20] [--tokens 256] [--small]
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from _language_model import load

import tedsl.torch as T

LOSSES = {
    "PyTorch": lambda hidden, weight, labels: F.cross_entropy(hidden @ weight.T, labels),
    "tedsl": lambda hidden, weight, labels: T.cross_entropy(hidden @ weight.T, labels),
    "tedsl, fused": T.linear_cross_entropy,
}


def train(name: str, options: argparse.Namespace) -> tuple[list[float], float, float]:
    """Return the loss at each step, the seconds that a typical step took, and the process's peak bytes."""
    model, tokens = load(options.small)
    model.eval()  # No dropout, so that the runs can be compared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    curve, seconds = [], []
    for step in range(options.steps):
        start = time.perf_counter()
        first = step * options.tokens % (len(tokens) - options.tokens)
        text = tokens[first : first + options.tokens + 1]
        hidden = model.transformer(text[None, :-1]).last_hidden_state[0]
        loss = LOSSES[name](hidden, model.lm_head.weight, text[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return curve, statistics.median(seconds), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=256, help="in each step; at most 1024")
    parser.add_argument(
        "--small", action="store_true", help="use a tiny untrained model, and download nothing"
    )
    options = parser.parse_args()
    if options.steps < 1 or not 1 <= options.tokens <= 1024:
        parser.error("--steps must be at least 1, and --tokens from 1 to 1024")

    # A process for each run, so that each has its own peak. They start from one that has done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.gpt2.modeling_gpt2"])
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        curves, seconds, peaks = zip(*pool.map(train, LOSSES, [options] * len(LOSSES)), strict=True)

    rows = {"": LOSSES}
    for step, losses in enumerate(zip(*curves, strict=True), 1):
        rows[f"step {step}"] = [f"{loss:.5f}" for loss in losses]
    rows["time a step"] = [f"{each:.3f} s" for each in seconds]
    rows["peak memory"] = [f"{each / 1e6:,.0f} MB" for each in peaks]
    for label, cells in rows.items():
        print(f"{label:12}", *(f"{cell:>14}" for cell in cells))
    gap = max(max(losses) - min(losses) for losses in zip(*curves, strict=True))
    print(f"The curves differ by at most {gap:.1e}.")
    assert gap < 1e-3


if __name__ == "__main__":
    main()
