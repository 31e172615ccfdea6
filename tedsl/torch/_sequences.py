"""The sequence losses, for PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from tedsl.errors import located
from tedsl.lang.tensor import Tensor
from tedsl.nn._sequences import ctc
from tedsl.torch._calls import stands_in
from tedsl.torch._dispatch import is_eager
from tedsl.torch._errors import TorchShapeError
from tedsl.torch._formulas import FUNCTIONS
from tedsl.torch._operators import call

Lengths: TypeAlias = torch.Tensor | Sequence[int]


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    labels = targets.astype("int64")
    return ctc(log_probs, labels, input_lengths, target_lengths, blank, reduction, zero_infinity, True)


FUNCTIONS["tedsl.torch.ctc_loss"] = _ctc_loss


@stands_in
def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Like ``torch.nn.functional.ctc_loss``, which takes **log-probabilities**.

    Like PyTorch's, the gradient is the true one plus ``exp(log_probs)``, a term that a log-softmax cancels.
    """
    frames, counts = _as_tensor(input_lengths), _as_tensor(target_lengths)
    if isinstance(targets, torch.Tensor) and targets.ndim == 1 and _can_read(counts) and is_eager([targets]):
        targets = _padded(targets, counts.reshape(-1))
    moved = (_beside(each, log_probs) for each in (targets, frames, counts))
    return call("tedsl.torch.ctc_loss", (log_probs, *moved, blank, reduction, bool(zero_infinity)), {})


def _can_read(counts: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and is_eager([counts]) and counts.is_cpu and counts.numel() > 0


def _padded(labels: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Give each sample a row. A kernel that cannot know the longest would make room for one label a frame."""
    if counts.is_floating_point() or counts.min() < 0 or counts.sum() != len(labels):
        message = f"the targets are {len(labels)} labels in one row, but target_lengths is {counts.tolist()}"
        raise TorchShapeError(located(f"{message}; those must be whole numbers with that sum"))
    return torch.nn.utils.rnn.pad_sequence(list(labels.split(counts.tolist())), batch_first=True)


def _as_tensor(lengths: Any) -> Any:
    """As a tensor, each new list of lengths needs no new kernel."""
    return torch.tensor(lengths, dtype=torch.int64) if isinstance(lengths, list | tuple | int) else lengths


def _beside(value: Any, like: Any) -> Any:
    """Lengths and labels are often left on the host."""
    return (
        value.to(like.device) if isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor) else value
    )


def rnnt_loss(
    logits: torch.Tensor,
    targets: torch.Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> torch.Tensor:
    """Return the RNN transducer's loss from **logits**, with the arguments of torchaudio's."""
    moved = (
        _beside(each, logits) for each in (targets, _as_tensor(logit_lengths), _as_tensor(target_lengths))
    )
    return call("tedsl.nn.rnnt_loss", (logits, *moved, blank, clamp, reduction, fused_log_softmax), {})


def crf_loss(
    emissions: torch.Tensor,
    tags: torch.Tensor,
    transitions: torch.Tensor,
    lengths: Lengths | None = None,
    start_transitions: torch.Tensor | None = None,
    end_transitions: torch.Tensor | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """Return the negative log-likelihood of ``tags`` under a linear-chain CRF; see ``tedsl.nn.crf_loss``."""
    rest = _beside(_as_tensor(lengths), emissions), start_transitions, end_transitions, reduction
    return call("tedsl.nn.crf_loss", (emissions, tags, transitions, *rest), {})


def soft_dtw(
    x: torch.Tensor,
    y: torch.Tensor,
    gamma: float | torch.Tensor = 1.0,
    x_lengths: Lengths | None = None,
    y_lengths: Lengths | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """Return the soft dynamic time warping cost between two series; see ``tedsl.nn.soft_dtw``."""
    lengths = (_beside(_as_tensor(each), x) for each in (x_lengths, y_lengths))
    return call("tedsl.nn.soft_dtw", (x, y, gamma, *lengths, reduction), {})


class CTCLoss(torch.nn.CTCLoss):
    def forward(
        self,
        log_probs: torch.Tensor,
        targets: torch.Tensor,
        input_lengths: torch.Tensor,
        target_lengths: torch.Tensor,
    ) -> torch.Tensor:
        options = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
