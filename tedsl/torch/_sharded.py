"""DTensors. Cross-entropy works on each process's own rows and classes; any other op on whole tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils import _pytree as pytree

from tedsl.errors import located
from tedsl.torch._errors import TorchShapeError


def mesh_of(values: Iterable[Any]) -> Any:
    """Return the device mesh of the first DTensor, if there is one."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for each in values:
        if type(each) is kind:
            return each.device_mesh
    return None


def replicated(
    function: Callable[..., Any], mesh: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Call ``function`` on whole tensors in every process."""
    from torch.distributed.tensor import DTensor, Replicate

    args, keywords = pytree.tree_map_only(DTensor, DTensor.full_tensor, (args, keywords))
    everywhere = [Replicate()] * mesh.ndim
    return pytree.tree_map_only(
        torch.Tensor, lambda each: DTensor.from_local(each, mesh, everywhere), function(*args, **keywords)
    )


class Layout:
    """Which dimensions of a mesh split the rows of a loss, and which one its classes.

    Along the others, every process does the same work. A plain tensor counts as replicated.
    """

    def __init__(self, mesh: Any, rows: Any, row_axes: Sequence[int], classes: Any, class_axis: int) -> None:
        def shards(tensor: Any) -> dict[int, int]:
            placements = enumerate(getattr(tensor, "placements", ()))
            return {k: each.dim % tensor.ndim for k, each in placements if type(each).__name__ == "Shard"}

        self.mesh = mesh
        self.rows = {k: row_axes.index(axis) for k, axis in shards(rows).items() if axis in row_axes}
        """For each such dimension, the axis of the labels that it splits."""
        splitting = [k for k, axis in shards(classes).items() if axis == class_axis and k not in self.rows]
        self.classes = splitting[-1] if splitting else None

    def local(
        self, tensor: Any, row_axes: Sequence[int] = (), class_axis: int | None = None, shared: bool = True
    ) -> Any:
        """Return this process's part. If other processes have the same part, their gradients add up.

        Those of a tensor that is not ``shared`` among the shards of the classes are each complete already.
        """
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        if tensor is None:
            return None
        placements, gradients = [Replicate()] * self.mesh.ndim, [Replicate()] * self.mesh.ndim
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, placements)
        for k, position in self.rows.items():
            placements[k] = Shard(row_axes[position]) if row_axes else Replicate()
            gradients[k] = placements[k] if row_axes else Partial()
        if self.classes is not None and class_axis is not None:
            placements[self.classes] = gradients[self.classes] = Shard(class_axis)
        elif self.classes is not None and shared:
            gradients[self.classes] = Partial()
        part = tensor.redistribute(self.mesh, placements).to_local(grad_placements=gradients)
        return part.wait() if hasattr(part, "trigger_wait") else part

    def loss(
        self, losses: Callable[..., Any], target: Any, weight: Any, reduction: str, ignore_index: int
    ) -> Any:
        """``losses(labels, weight, reduction)`` gives this process's share."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        if reduction not in ("none", "mean", "sum"):
            raise TorchShapeError(located(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}"))
        labels, weight = self.local(target, range(target.ndim)), self.local(weight, shared=False)
        result = losses(labels, weight, "none" if reduction == "none" else "sum")
        if reduction == "none":
            placements = [
                Shard(self.rows[k]) if k in self.rows else Replicate() for k in range(self.mesh.ndim)
            ]
            strides = torch.empty(target.shape, device="meta").stride()
            return DTensor.from_local(
                result.contiguous(), self.mesh, placements, shape=target.shape, stride=strides
            )
        counted = labels != ignore_index
        count = counted.sum() if weight is None else weight[labels[counted]].sum()
        totals = torch.stack([result.double(), count.double()])
        for k in self.rows:
            totals = _Sum.apply(totals, self.mesh.get_group(k))
        total = totals[0] / totals[1] if reduction == "mean" else totals[0]
        return DTensor.from_local(total.to(result.dtype), self.mesh, [Replicate()] * self.mesh.ndim)


class _Sum(torch.autograd.Function):
    """Every process goes on to compute the same loss, so each already has the gradient of its own term."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        total = own.clone()
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream, None
