"""Train distilgpt2 with direct preference optimisation, written as a plain formula of hidden states.

pip install torch transformers
python examples/dpo.py [--steps 10] [--pairs 2] [--tokens 256] [--small]

The same formula runs in PyTorch and under ``tedsl.torch.op``, where the logits never exist whole.
The preferred continuation of each prompt is its real one, and the other comes from elsewhere in the text.
"""

import argparse
import copy
import time
from typing import Any

import torch
from _language_model import Run, compare, load

import tedsl.torch
from tedsl import ops

BETA = 0.1


def log_likelihoods(X: Any, hidden: Any, weight: Any, ids: Any, mask: Any) -> Any:
    """Return the log-probability of each sequence's answer. ``X`` is ``torch`` or ``tedsl.ops``."""
    pick = ops.take_along_axis if X is ops else torch.take_along_dim
    log_p = X.log_softmax((hidden @ weight.T)[:, :-1], -1)
    return (pick(log_p, ids[:, 1:, None], -1)[..., 0] * mask[:, 1:]).sum(1)


def dpo(X: Any, hidden: Any, weight: Any, ids: Any, mask: Any, reference: Any) -> Any:
    """The first half of the batch is preferred to the second."""
    reward = log_likelihoods(X, hidden, weight, ids, mask) - reference
    half = ids.shape[0] // 2
    return X.log1p(X.exp(-BETA * (reward[:half] - reward[half:]))).mean()


FORMULAS = {
    "PyTorch": (lambda *args: log_likelihoods(torch, *args), lambda *args: dpo(torch, *args)),
    "tedsl": (
        tedsl.torch.op(lambda *args: log_likelihoods(ops, *args)),
        tedsl.torch.op(lambda *args: dpo(ops, *args)),
    ),
}


def batch(tokens: torch.Tensor, step: int, pairs: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(step % 4)  # Four batches, so that the loss can fall.
    starts = torch.randint(len(tokens) - length, (2 * pairs, 1), generator=generator)
    ids, prompt = tokens[starts + torch.arange(length)], length // 4
    ids[pairs:, :prompt] = ids[:pairs, :prompt]
    return ids, (torch.arange(length) >= prompt).float().expand(2 * pairs, length)


def train(name: str, options: argparse.Namespace) -> Run:
    model, tokens = load(options.small)
    model.eval()  # No dropout, so that the runs can be compared.
    frozen = copy.deepcopy(model)
    score, loss_of = FORMULAS[name]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    curve, seconds = [], []
    for step in range(options.steps):
        start = time.perf_counter()
        ids, mask = batch(tokens, step, options.pairs, options.tokens)
        with torch.no_grad():
            reference = score(frozen.transformer(ids).last_hidden_state, frozen.lm_head.weight, ids, mask)
        loss = loss_of(model.transformer(ids).last_hidden_state, model.lm_head.weight, ids, mask, reference)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return Run.of(curve, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--pairs", type=int, default=2, help="of sequences in each step")
    parser.add_argument("--tokens", type=int, default=256, help="in each sequence; from 4 to 1024")
    parser.add_argument(
        "--small", action="store_true", help="use a tiny untrained model, and download nothing"
    )
    options = parser.parse_args()
    if min(options.steps, options.pairs) < 1 or not 4 <= options.tokens <= 1024:
        parser.error("--steps and --pairs must be at least 1, and --tokens from 4 to 1024")
    compare(train, list(FORMULAS), options)


if __name__ == "__main__":
    main()
