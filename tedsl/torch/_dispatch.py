"""``torch.ops.tedsl.evaluate``: the operator through which tracers, modes and transforms see a formula."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tedsl.errors import TedslError
from tedsl.ir.expr import Binary, Const, Expr
from tedsl.lang.declare import size_var
from tedsl.torch._errors import TRANSLATIONS, translated
from tedsl.torch._formulas import Formula, Layout, formula_from
from tedsl.torch._templates import PLAIN
from tedsl.torch._unbacked import assume_equalities

_is_batched = torch._C._functorch.is_legacy_batchedtensor
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def is_eager(inputs: Sequence[Any]) -> bool:
    """Whether these are real tensors and nothing is watching, so that the dispatcher can be skipped."""
    for each in inputs:
        if type(each) is not float and (type(each) not in PLAIN or each.is_meta or _is_batched(each)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def launch(kernel: Callable[..., Any], inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    try:
        outputs: tuple[torch.Tensor, ...] = kernel(*inputs)
    except tuple(TRANSLATIONS) as error:
        raise translated(error) from None
    return outputs


def run(formula: Formula, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """Return a formula's outputs, with no autograd of their own."""
    if is_eager(inputs):
        return launch(formula.kernel, inputs)
    tensors = [each for each in inputs if type(each) is not float]
    return tuple(evaluate(formula.text, tensors, [each for each in inputs if type(each) is float]))


def merged(formula: Formula, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
    sources = iter(scalars), iter(tensors)
    return [next(sources[is_tensor]) for is_tensor in formula.is_tensor]


@torch.library.custom_op(
    "tedsl::evaluate", mutates_args=(), schema="(str formula, Tensor[] tensors, float[] scalars) -> Tensor[]"
)
def evaluate(formula: str, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
    found = formula_from(formula)
    return list(launch(found.kernel, merged(found, tensors, scalars)))


def _without_data(formula: str, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[Any]:
    found = formula_from(formula)
    inputs = merged(found, tensors, scalars)
    # Host tensors may stand beside another device's, and then the results are on that device.
    like = next((each for each in tensors if each.device.type != "cpu"), tensors[0])
    if found.step:
        # A gradient is like its variable. A trace would have to see how the upstream sizes follow from those.
        gradients = [like.new_empty(inputs[k].shape, dtype=inputs[k].dtype) for k in found.step[1]]
        if found.step[0] == "pullback":
            return gradients
        return [*_without_data(repr(found.origin[:-1]), tensors, scalars), *gradients]
    outputs = layout_of(found, inputs).outputs
    return [like.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs]


evaluate.register_fake(_without_data)


@evaluate.register_vmap
def _one_by_one(info: Any, axes: Any, formula: str, tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
    def sample(number: int) -> list[torch.Tensor]:
        pairs = zip(tensors, axes[1], strict=True)
        return [each if axis is None else each.select(axis, number) for each, axis in pairs]

    if not info.batch_size:
        # A sum over no samples has the shape of one.
        like = [
            each if axis is None else each.sum(axis).to(each.dtype)
            for each, axis in zip(tensors, axes[1], strict=True)
        ]
        empty = [each.new_empty((0, *each.shape)) for each in _without_data(formula, like, scalars)]
        return empty, [0] * len(empty)
    results = [evaluate(formula, sample(number), scalars) for number in range(info.batch_size)]
    outputs = [torch.stack(each) for each in zip(*results, strict=True)]
    return outputs, [0] * len(outputs)


def layout_of(formula: Formula, inputs: Sequence[Any]) -> Layout:
    """Check a call and return its layout. A tracer's symbolic sizes stay so, if the function allows."""
    if torch._C._get_tracing_state():  # Under torch.jit.trace, sizes are tensors.
        return formula.layout(
            *(each if type(each) is float else (tuple(map(int, each.shape)), each.dtype) for each in inputs)
        )
    described: list[Any] = [each if type(each) is float else (each.shape, each.dtype) for each in inputs]
    try:
        return formula.layout(*described)
    except TypeError:  # A symbolic size has no hash.
        if all(type(size) is int for each in described if type(each) is tuple for size in each[0]):
            raise
    shapes = [each[0] for each in described if type(each) is tuple]

    def with_shapes(shapes: Sequence[Sequence[Any]], convert: Callable[[Any], Any]) -> list[Any]:
        converted = (tuple(map(convert, shape)) for shape in shapes)
        return [each if type(each) is float else (next(converted), each[1]) for each in described]

    def symbolic(shapes: Sequence[Sequence[Any]], also: Sequence[int] = ()) -> Layout | None:
        """Trace with a variable for each symbolic size, and for the numbers in ``also``."""
        sizes: dict[Expr, torch.SymInt] = {}

        def variable(size: Any) -> Any:
            if type(size) is int and size not in also:
                return size
            known = next((each for each, other in sizes.items() if guard_or_false(size == other)), None)
            sizes[known := size_var("size") if known is None else known] = size
            return known

        try:
            structure, outputs = formula.trace_layout(*with_shapes(shapes, variable))
            return Layout(structure, tuple((tuple(_size(n, sizes) for n in each), d) for each, d in outputs))
        except (TedslError, TypeError, KeyError):
            return None

    layout = symbolic(shapes) or assume_equalities(shapes, symbolic)
    # Else it needs real extents. Taking them makes the tracer guard on them, and raises any true error.
    return layout or formula.layout(*with_shapes(shapes, int))


def _size(extent: Any, sizes: Mapping[Expr, torch.SymInt]) -> Any:
    match extent:
        case int():
            return extent
        case Const(value):
            return value
        case Binary(symbol, left, right):
            return _ARITHMETIC[symbol](_size(left, sizes), _size(right, sizes))
    return sizes[extent]
