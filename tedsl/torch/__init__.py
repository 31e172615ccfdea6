"""PyTorch's losses, as tedsl kernels, and ``op`` for your own. See docs/pytorch.md."""

from tedsl.errors import install_line as _install_line

try:
    import torch as _torch
except ImportError as error:
    raise ImportError(f"tedsl.torch needs PyTorch: {_install_line('torch')}") from error

from tedsl.torch._distributed import vocab_parallel_cross_entropy
from tedsl.torch._functional import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cosine_embedding_loss,
    cross_entropy,
    dice_loss,
    focal_loss,
    gaussian_nll_loss,
    hinge_embedding_loss,
    huber_loss,
    js_div,
    kl_div,
    l1_loss,
    linear_cross_entropy,
    margin_ranking_loss,
    mse_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    multilabel_soft_margin_loss,
    nll_loss,
    poisson_nll_loss,
    sigmoid_focal_loss,
    smooth_l1_loss,
    soft_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from tedsl.torch._modules import (
    BCELoss,
    BCEWithLogitsLoss,
    CosineEmbeddingLoss,
    CrossEntropyLoss,
    GaussianNLLLoss,
    HingeEmbeddingLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    LinearCrossEntropyLoss,
    MarginRankingLoss,
    MSELoss,
    MultiLabelMarginLoss,
    MultiLabelSoftMarginLoss,
    MultiMarginLoss,
    NLLLoss,
    PoissonNLLLoss,
    SmoothL1Loss,
    SoftMarginLoss,
    TripletMarginLoss,
    TripletMarginWithDistanceLoss,
)
from tedsl.torch._operators import op
from tedsl.torch._patch import patch
from tedsl.torch._sequences import CTCLoss, crf_loss, ctc_loss, rnnt_loss, soft_dtw
from tedsl.torch.backend.explain import explain

__all__ = [
    "op", "explain", "patch",
    "cross_entropy", "linear_cross_entropy", "vocab_parallel_cross_entropy", "nll_loss",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss",
    "multilabel_soft_margin_loss", "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss",
    "poisson_nll_loss", "gaussian_nll_loss", "margin_ranking_loss", "hinge_embedding_loss",
    "cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss", "multi_margin_loss",
    "multilabel_margin_loss", "focal_loss", "sigmoid_focal_loss", "js_div", "dice_loss",
    "CrossEntropyLoss", "LinearCrossEntropyLoss", "NLLLoss", "BCELoss", "BCEWithLogitsLoss", "SoftMarginLoss",
    "MultiLabelSoftMarginLoss", "KLDivLoss", "MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss",
    "PoissonNLLLoss", "GaussianNLLLoss", "MarginRankingLoss", "HingeEmbeddingLoss", "CosineEmbeddingLoss",
    "TripletMarginLoss", "TripletMarginWithDistanceLoss", "MultiMarginLoss", "MultiLabelMarginLoss",
    "ctc_loss", "CTCLoss", "rnnt_loss", "crf_loss", "soft_dtw",
]  # fmt: skip


def __getattr__(name: str) -> object:
    """All else is ``torch.nn.functional``'s, so that this module can take its place."""
    if name.startswith("__") or not hasattr(_torch.nn.functional, name):
        raise AttributeError(f"neither tedsl.torch nor torch.nn.functional has {name!r}")
    return getattr(_torch.nn.functional, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_torch.nn.functional)})
