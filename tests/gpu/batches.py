"""A small batch on the GPU, and a check of its cross-entropy against float64."""

import torch
import torch.nn.functional as F


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits, labels = (
        torch.randn(37, 1003, generator=generator),
        torch.randint(1003, (37,), generator=generator),
    )
    return logits.cuda(), labels.cuda()


def check(results, logits, labels, upstream=1.0):
    loss = F.cross_entropy(x := logits.detach().double().requires_grad_(), labels)
    expected = loss.detach(), torch.autograd.grad(loss * upstream, x)[0]
    torch.testing.assert_close(
        [each.detach().double() for each in results], list(expected), rtol=1e-4, atol=1e-9
    )
