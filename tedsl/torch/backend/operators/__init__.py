"""ATen's operators in terms of ``tedsl.ops``, with PyTorch's values, types and gradients at kinks."""

from tedsl.torch.backend.operators import indexing, layers, layout, pointwise, reductions  # noqa: F401
from tedsl.torch.backend.operators.table import TABLE

__all__ = ["TABLE"]
