"""Tags: what a computation claims about its own shape. ``compute`` checks each claim."""

__all__ = ["ELEMWISE", "BROADCAST", "INJECTIVE", "COMM_REDUCE", "OPAQUE"]

ELEMWISE = "elemwise"
"""Each element comes from the elements at the same position (or from single-element tensors)."""
BROADCAST = "broadcast"
"""As ELEMWISE, but an input may lack some axes. The rest keep their order."""
INJECTIVE = "injective"
"""Each element comes from a fixed number of elements, anywhere: there is no reduction."""
COMM_REDUCE = "comm_reduce"
"""A reduction with a commutative reducer."""
OPAQUE = "opaque"
"""No claim."""
