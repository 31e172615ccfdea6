"""An output layer and its loss, as one function."""

from __future__ import annotations

from tedsl import ops
from tedsl.errors import ShapeError, located
from tedsl.lang.tensor import Tensor, format_shape, same_extent, same_shape
from tedsl.nn._arguments import floats
from tedsl.nn._cross_entropy import softmax_cross_entropy
from tedsl.ops._arguments import Scalar, shown


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    linear_bias: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    z_loss: Scalar = 0.0,
    softcap: Scalar | None = None,
) -> Tensor:
    """Return ``softmax_cross_entropy(hidden @ linear_weight.T + linear_bias, targets, ...)``.

    ``hidden`` is ``(D,)`` or ``(N, D)``, and ``linear_weight`` is ``(C, D)``, or with a batch
    ``(C, d1, ..., D)``. ``linear_bias`` has the weight's shape without ``D``.

    The automatic schedule runs the rows in chunks, loss and gradients together, so it never holds all
    the logits. It does the same for any other loss of a matrix product.
    """
    logits = output_layer(hidden, linear_weight, linear_bias)
    loss: Tensor = softmax_cross_entropy(
        logits, targets, weights, reduction, ignore_index, label_smoothing, z_loss, softcap
    )
    return loss


def output_layer(hidden: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> Tensor:
    """Return the logits of ``linear_cross_entropy``."""
    name = "linear_cross_entropy"
    hidden = floats(hidden, f"the hidden states of {name}")
    linear_weight = floats(linear_weight, f"the linear weight of {name}")
    classes = linear_weight.shape[:-1]
    ranks_fit = hidden.ndim == 2 or (hidden.ndim == 1 and len(classes) == 1)
    if not (classes and ranks_fit and same_extent(hidden.shape[-1], linear_weight.shape[-1])):
        raise ShapeError(
            located(
                f"{shown(hidden)} and {shown(linear_weight)}, but {name} needs (N, D) and (C, D). Reshape a "
                "batch of sequences to (N, D), and transpose a weight of shape (D, C)"
            )
        )
    logits = ops.einsum("...d,cd->...c" if len(classes) == 1 else "nd,...d->n...", hidden, linear_weight)
    if linear_bias is not None:
        linear_bias = floats(linear_bias, f"the linear bias of {name}")
        if not same_shape(linear_bias.shape, classes):
            message = f"{shown(linear_bias)} and {shown(linear_weight)}, so {name} needs a bias of shape"
            raise ShapeError(located(f"{message} {format_shape(classes)}"))
        logits = logits + linear_bias
    return logits
