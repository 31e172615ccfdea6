"""Call a user's reference function, whatever its parameters are called and whichever library it uses."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.driver.pytree import flatten, unflatten
from tedsl.errors import DTypeError
from tedsl.ir.dtypes import FLOATS
from tedsl.runtime.arrays import host_view, is_array, is_on_gpu

HEADS = "head_grads"


def as_array(value: Any, label: str) -> np.ndarray:
    if is_on_gpu(value) and hasattr(value, "cpu"):
        value = value.cpu()
    array = host_view(value, label) if is_array(value) else np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name not in FLOATS:
        raise DTypeError(f"{label} must be an array or a number, not {type(value).__name__}")
    return array


def widened(array: np.ndarray) -> np.ndarray:
    """Return a copy, in float64 if it holds floats."""
    return array.astype(np.float64 if array.dtype.name in FLOATS else array.dtype)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **keywords: None).parameters


def accepted(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of ``options`` that ``function`` can take by keyword."""
    parameters = parameters_of(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def call_reference(
    function: Callable[..., Any],
    inputs: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    heads: Any = None,
) -> Any:
    """Pass ``inputs`` by name if ``function`` has those names, and otherwise in order.

    The heads go to the parameter ``head_grads``, or to the one left over, or else first.
    """
    parameters = parameters_of(function)
    named = [
        name
        for name, each in parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    takes_order = any(
        each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters.values()
    )
    spare = [name for name in named if name not in inputs and name not in options]
    spare = [name for name in spare if name == HEADS or parameters[name].default is inspect.Parameter.empty]
    keywords = accepted(function, options)
    args: list[Any] = []
    if (set(inputs) <= set(named) or (takes_any and not takes_order)) and len(spare) <= (heads is not None):
        keywords |= inputs
        if heads is not None:
            keywords[spare[0] if spare else HEADS] = heads
    else:
        args += inputs.values()
        if heads is not None:
            args.insert(named.index(HEADS) if HEADS in named else 0, heads)
    return call_with_arrays(function, args, keywords)


def call_with_arrays(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call with copies of the NumPy arrays, or if the function refuses them, with PyTorch tensors."""

    def call(convert: Callable[[np.ndarray], Any]) -> Any:
        leaves: list[Any] = []
        structure = flatten((list(args), dict(keywords)), leaves)
        copies = [convert(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        own_args, own_keywords = unflatten(structure, copies)
        with np.errstate(all="ignore"):
            return function(*own_args, **own_keywords)

    try:
        return call(lambda array: array)
    except (TypeError, AttributeError) as refusal:
        if "torch" not in sys.modules:
            raise
        try:
            return call(sys.modules["torch"].from_numpy)
        except Exception as error:
            refusal.add_note(f"With PyTorch tensors for the arrays, it raised {error!r}")
        raise
