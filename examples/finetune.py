"""Fine-tune distilgpt2 with PyTorch's loss, with tedsl's, and with tedsl's fused output layer and loss.

pip install torch transformers
python examples/finetune.py [--steps 20] [--tokens 256] [--small]
"""

import argparse
import time

import torch
import torch.nn.functional as F
from _language_model import Run, compare, load

import tedsl.torch as T

LOSSES = {
    "PyTorch": lambda hidden, weight, labels: F.cross_entropy(hidden @ weight.T, labels),
    "tedsl": lambda hidden, weight, labels: T.cross_entropy(hidden @ weight.T, labels),
    "tedsl, fused": T.linear_cross_entropy,
}


def train(name: str, options: argparse.Namespace) -> Run:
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
    return Run.of(curve, seconds)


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
    compare(train, list(LOSSES), options)


if __name__ == "__main__":
    main()
