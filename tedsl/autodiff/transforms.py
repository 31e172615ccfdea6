"""``gradient`` on tensors, and ``grad`` and ``value_and_grad`` on functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.autodiff.controls import Transformed, copy, function_name
from tedsl.autodiff.derivation import Derivation
from tedsl.autodiff.reverse import Variable
from tedsl.autodiff.trees import leaves, map_leaves, unchanged_containers
from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS, promote
from tedsl.ir.expr import Binary, Expr, Has, Var
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.tensor import Tensor, as_view, format_shape, same_shape


def gradient(output: Tensor, inputs: Any, head: Tensor | None = None) -> list[Tensor]:
    """Return the gradient of ``sum(output * head)`` with respect to each of ``inputs``.

    ``head`` has the shape of ``output``, perhaps after more axes, which then lead each gradient too.
    With no head the result is the whole Jacobian, of shape ``output.shape + input.shape``: for a
    loss with no axes, simply its gradient. An input is a tensor, or a floating ``te.var``.
    """
    variables = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not isinstance(output, Tensor):
        raise DTypeError(located(f"te.gradient needs a tensor as its output, not {type(output).__name__}"))
    for each in (output, *variables):
        if not isinstance(each, Tensor | Var):
            raise DTypeError(located(_not_symbolic("te.gradient", each)))
        _require_float(each)
    if head is None:
        head = _identity(output) if output.ndim else None
    elif not isinstance(head, Tensor):
        raise DTypeError(located(f"the head of {output.name!r} must be a tensor, not {type(head).__name__}"))
    elif head.ndim < output.ndim or not same_shape(head.shape[head.ndim - output.ndim :], output.shape):
        raise ShapeError(
            located(
                f"the head {head.name!r} has shape {format_shape(head.shape)}, which must end with the "
                f"shape {format_shape(output.shape)} of {output.name!r}"
            )
        )
    return Derivation(output, tuple(variables), head, user_location()).gradients()


def _identity(output: Tensor) -> Tensor:
    axes = spatial_axes((*output.shape, *output.shape))
    same = fold.conjunction(a == b for a, b in zip(axes, axes[output.ndim :], strict=False))
    return define(axes, (fold.cast(same, output.dtype),), "identity").output(0)


def _require_float(variable: Tensor | Var) -> None:
    if variable.dtype not in FLOATS:
        message = f"{variable.name!r} is {variable.dtype}, and only floating-point values have gradients"
        raise DTypeError(located(f"{message}; leave it out, or convert it with astype"))


def _not_symbolic(caller: str, value: Any) -> str:
    return (
        f"{caller} works on tensors that have no values yet, not on {type(value).__name__}. "
        "To run on arrays, wrap it in te.jit, as in te.jit(te.grad(fn))(x); or use te.placeholder"
    )


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives ``(fn(...), gradient)``, where ``fn`` returns a loss with no axes.

    The gradient is that of positional argument ``argnums``, nested as it is; a tuple of positions
    gives a tuple. With ``has_aux``, ``fn`` returns ``(loss, aux)``, and the value is that pair.
    """
    name = function_name(fn, "te.grad")
    positions = tuple(argnums) if isinstance(argnums, tuple | list) else (argnums,)
    if not all(type(position) is int for position in positions):
        raise DTypeError(located(f"argnums must be an integer or a tuple of them, not {argnums!r}"))

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _by_position(fn, args, kwargs, positions)
        given = leaves((args, kwargs))
        concrete = [leaf for leaf in given if isinstance(leaf, float) or hasattr(leaf, "shape")]
        if concrete and not any(isinstance(leaf, Tensor | Expr) for leaf in given):
            raise DTypeError(located(_not_symbolic(f"the gradient of {name}", concrete[0])))
        floats = [leaf.dtype for leaf in given if isinstance(leaf, Tensor) and leaf.dtype in FLOATS]
        widest = functools.reduce(promote, floats, "float32")
        arguments = list(args)
        for position in positions:
            if not -len(args) <= position < len(args):
                message = f"argnums asks for argument {position} of {name}, which was given {len(args)}"
                raise ShapeError(located(message))
        for position in dict.fromkeys(position % len(args) for position in positions):
            arguments[position] = map_leaves(lambda leaf: _own_variable(leaf, name, widest), args[position])
        with unchanged_containers({f"argument {each} of {name}": arguments[each] for each in positions}):
            value = fn(*arguments, **kwargs)
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise DTypeError(located(f"with has_aux=True, {name} must return a pair (loss, aux)"))
        loss = _as_loss(value[0] if has_aux else value, name)
        wanted = tuple(arguments[position] for position in positions)
        flat = iter(Derivation(loss, tuple(leaves(wanted)), None, user_location()).gradients())
        gradients = map_leaves(lambda _: next(flat), wanted)
        return (loss, value[1]) if has_aux else loss, gradients[0] if isinstance(argnums, int) else gradients

    return Transformed(differentiated, value_and_grad, fn, argnums, has_aux)


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the gradient of ``fn``, or with ``has_aux`` gives ``(gradient, aux)``.

    See ``value_and_grad``.
    """
    both = value_and_grad(fn, argnums, has_aux)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return Transformed(differentiated, grad, fn, argnums, has_aux)


def _by_position(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Find a differentiated argument that was passed by name, or left at its default."""
    if all(position < len(args) for position in positions):
        return args, kwargs
    try:
        bound = inspect.signature(fn).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _own_variable(leaf: Any, name: str, widest: str) -> Variable:
    """Return ``leaf`` under a new identity, so that other uses of it stay constants to this gradient."""
    if isinstance(leaf, Tensor):
        _require_float(leaf)
        return as_view(copy(leaf))
    if isinstance(leaf, Expr) and leaf.dtype in FLOATS and leaf.free and not leaf.has & (Has.READ | Has.AXIS):
        # A tensor would not take the type of what it meets, as a run-time scalar must.
        newest = Var("now").serial
        while leaf.serial < newest:
            leaf = Binary("*", leaf, fold.const(1, leaf.dtype))
        return leaf
    if isinstance(leaf, float):
        return define((), (fold.const(leaf, widest),), "scalar").output(0)
    if isinstance(leaf, Expr) and leaf.dtype in FLOATS:
        return define((), (leaf,), "scalar").output(0)
    if hasattr(leaf, "shape"):
        raise DTypeError(located(_not_symbolic(f"the gradient of {name}", leaf)))
    raise DTypeError(
        located(f"{name} has no gradient with respect to {leaf!r}; pass a float or a floating-point array")
    )


def _as_loss(value: Any, name: str) -> Tensor:
    if isinstance(value, Expr | float):
        value = define((), (value,), "loss").output(0)
    if not isinstance(value, Tensor):
        hint = "; to return more, use has_aux=True" if isinstance(value, tuple | list) else ""
        raise DTypeError(located(f"{name} must return a tensor, not {type(value).__name__}{hint}"))
    if value.ndim:
        raise ShapeError(
            located(
                f"{name} must return a loss with no axes, but {value.name!r} has shape "
                f"{format_shape(value.shape)}; reduce it with ops.sum or ops.mean",
                value.op.location,
            )
        )
    _require_float(value)
    return value
