"""The loss and gradient of distilgpt2's logits on 1,024 tokens of real text, against PyTorch's.

pip install torch transformers
python examples/gpt2_loss.py [--small]
"""

import argparse
import timeit

import torch
from _language_model import load

import tedsl as te

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true", help="use a tiny untrained model, and download nothing")
model, tokens = load(parser.parse_args().small)
with torch.no_grad():
    logits, labels = model.eval()(tokens[None, :1024]).logits[0], tokens[1:1025]

ours = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy))


def theirs(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.detach().requires_grad_()
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


loss, gradient = ours(logits, labels)
exact_loss, exact_gradient = theirs(logits.double(), labels)
loss_error = abs(loss / exact_loss - 1)
gradient_error = (gradient - exact_gradient).abs().max() / exact_gradient.abs().max()
print(f"{len(logits):,} tokens, {logits.shape[1]:,} classes")
print(f"loss {loss:.6f}; PyTorch in float64 {exact_loss:.6f}; relative error {loss_error:.1e}")
print(f"largest error of the gradient, relative to its largest value: {gradient_error:.1e}")
assert loss_error < 1e-5 and gradient_error < 1e-5

del gradient, exact_gradient
for name, step in ("tedsl", ours), ("PyTorch", theirs):
    seconds = min(timeit.repeat(lambda step=step: step(logits, labels), number=1, repeat=5))
    print(f"{name:8} {seconds * 1e3:7.2f} ms for the loss and its gradient, in float32")
