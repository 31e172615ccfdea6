"""Losses and normalising layers, written in the language like any user's code."""

from tedsl.nn._binary import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    dice_loss,
    multilabel_soft_margin_loss,
    sigmoid_focal_loss,
    soft_margin_loss,
)
from tedsl.nn._convolution import conv1d, conv2d, conv3d
from tedsl.nn._cross_entropy import (
    cross_entropy,
    cross_entropy_with_logits,
    focal_loss,
    nll_loss,
    softmax_cross_entropy,
)
from tedsl.nn._divergences import js_div, kl_div
from tedsl.nn._linear import linear_cross_entropy
from tedsl.nn._margins import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from tedsl.nn._normalisation import cosine_similarity, layer_norm, normalize, pairwise_distance, rms_norm
from tedsl.nn._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tedsl.nn._regression import (
    gaussian_nll_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    poisson_nll_loss,
    smooth_l1_loss,
)
from tedsl.nn._resampling import interpolate
from tedsl.nn._sequences import crf_loss, ctc_loss, rnnt_loss, soft_dtw
from tedsl.nn._similarity import ssim
from tedsl.ops import log_softmax, softmax

__all__ = [
    "linear_cross_entropy",
    "softmax_cross_entropy", "nll_loss", "cross_entropy", "cross_entropy_with_logits", "focal_loss",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss",
    "multilabel_soft_margin_loss", "sigmoid_focal_loss", "dice_loss",
    "kl_div", "js_div",
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss",
    "margin_ranking_loss", "hinge_embedding_loss", "cosine_embedding_loss", "triplet_margin_loss",
    "triplet_margin_with_distance_loss", "multi_margin_loss", "multilabel_margin_loss",
    "ctc_loss", "rnnt_loss", "crf_loss", "soft_dtw",
    "layer_norm", "rms_norm", "normalize", "cosine_similarity", "pairwise_distance", "softmax", "log_softmax",
    "conv1d", "conv2d", "conv3d", "interpolate", "ssim",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
]  # fmt: skip
