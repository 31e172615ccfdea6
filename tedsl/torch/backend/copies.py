"""Let a kernel take over the writes to a tensor that PyTorch has just made, as in ``(a @ b).div_(n)``.

A kernel writes only to its own tensors. So a copy goes between the call that makes the tensor and all its
uses. If that copy ends up outside the kernels it is dropped, and the writes go to the tensor itself.
"""

from __future__ import annotations

import dataclasses

import torch

from tedsl.torch.backend import lowering
from tedsl.torch.backend.sizes import symbols_in
from tedsl.torch.backend.steps import Kind, Operation, TracedGraph, Unsupported, Value


def insert_copies(graph: TracedGraph) -> None:
    written = (each.owner for step in graph.steps if step.kind is Kind.COMPUTE for each in step.written)
    for value in dict.fromkeys(written):
        maker = value.step
        if not maker or maker.kind is not Kind.PURE or not maker.allocates or maker.result is not value:
            continue
        if maker.copied or symbols_in(value.example.shape) & graph.masks.keys():
            continue
        original, scratch = Value(value.example, maker), torch.fx.Graph()
        source = scratch.placeholder("original")
        value.step = copy = dataclasses.replace(
            maker,
            node=scratch.call_method("clone", (source,)),
            operands=[original],
            kind=Kind.COMPUTE,
            reason="",
            operations=[Operation("clone.default", (original,), {}, [value], maker.grad_enabled)],
            copied=original,
        )
        try:
            lowering.check(copy, graph.masks)
        except Unsupported:
            value.step = maker
            continue
        maker.result = graph.results[source] = original
        graph.steps.insert(graph.steps.index(maker) + 1, copy)
    for number, step in enumerate(graph.steps):
        step.number = number
