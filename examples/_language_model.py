"""What the GPT-2 examples share: the model, real text to feed it, and a table that compares runs."""

import argparse
import concurrent.futures
import multiprocessing
import pydoc_data.topics
import resource
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

MODEL = "distilbert/distilgpt2"


def load(small: bool) -> tuple[transformers.GPT2LMHeadModel, torch.Tensor]:
    """Return a model and many tokens. A small one is untrained, reads bytes, and needs no download."""
    text = "\n".join(pydoc_data.topics.topics.values())  # Python's language reference.
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if small:
        config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config), torch.tensor(list(text[:100_000].encode()))
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()[:40_000]))["input_ids"]
    return transformers.GPT2LMHeadModel.from_pretrained(MODEL), torch.tensor(tokens)


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    """That a typical step took."""
    peak: int
    """The most bytes that the process held."""

    @classmethod
    def of(cls, losses: list[float], seconds: list[float]) -> "Run":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return cls(losses, statistics.median(seconds), peak)


def compare(train: Callable[..., Run], names: list[str], options: argparse.Namespace) -> None:
    """Call ``train(name, options)`` for each name, print the runs side by side, and check that they agree."""
    # A process for each run, so that each has its own peak. They start from one that has done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.gpt2.modeling_gpt2"])
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        curves, seconds, peaks = zip(*pool.map(train, names, [options] * len(names)), strict=True)

    rows = {"": names}
    for step, losses in enumerate(zip(*curves, strict=True), 1):
        rows[f"step {step}"] = [f"{loss:.5f}" for loss in losses]
    rows["time a step"] = [f"{each:.3f} s" for each in seconds]
    rows["peak memory"] = [f"{each / 1e6:,.0f} MB" for each in peaks]
    for label, cells in rows.items():
        print(f"{label:12}", *(f"{cell:>14}" for cell in cells))
    gap = max(max(losses) - min(losses) for losses in zip(*curves, strict=True))
    print(f"The curves differ by at most {gap:.1e}.")
    assert gap < 1e-3
