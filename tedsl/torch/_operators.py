"""``op``: an array-level function as a PyTorch operator."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tedsl.autodiff.trees import leaves
from tedsl.driver.calls import Convention
from tedsl.driver.pytree import unflatten
from tedsl.errors import DTypeError
from tedsl.lang.tensor import Tensor
from tedsl.torch._autograd import apply
from tedsl.torch._dispatch import layout_of
from tedsl.torch._errors import TRANSLATIONS, translated
from tedsl.torch._formulas import FUNCTIONS, formula_of, parameter_names
from tedsl.torch._templates import template_of

_STATIC: dict[str, frozenset[str | int]] = {}
"""For each of the users' functions, the names and the positions of the arguments that are constants."""
_LIBRARY_FLOATS: tuple[Callable[[float], bool], frozenset[str | int]] = float.is_integer, frozenset()
"""In the library's losses, whole numbers such as 0 and 2 are constants: they select cheaper formulas."""


def op(fn: Callable[..., Any] | None = None, *, static_argnames: str | Iterable[str] = ()) -> Any:
    """Return ``fn``, which is written with ``tedsl.ops``, as a differentiable function of PyTorch tensors.

    As in ``jit``, floats are run-time scalars unless ``static_argnames`` names them, and defaults and
    all other arguments are constants of the kernel. ``fn`` returns a tensor, or a tuple, list or dict
    of them. Called with tedsl tensors, the result is just ``fn``.
    """
    if fn is None:
        return functools.partial(op, static_argnames=static_argnames)
    if not callable(fn):
        raise DTypeError(f"op takes a Python function on tedsl tensors, not {type(fn).__name__}")
    static = frozenset(Convention(fn, static_argnames, ()).static)
    named = fn.func if isinstance(fn, functools.partial) else fn
    stem = f"{named.__module__}.{getattr(named, '__qualname__', type(named).__name__)}"
    numbered = itertools.chain([stem], (f"{stem}#{number}" for number in itertools.count(2)))
    name = next(each for each in numbered if each not in FUNCTIONS)
    names = parameter_names(fn, len(inspect.signature(fn).parameters))
    FUNCTIONS[name], _STATIC[name] = fn, static | {k for k, n in enumerate(names) if n in static}

    @functools.wraps(fn, updated=())
    def operator(*args: Any, **keywords: Any) -> Any:
        return call(name, args, keywords)

    return operator


@torch.compiler.allow_in_graph
def call(name: str, args: Sequence[Any], keywords: Mapping[str, Any], overwrites: bool = False) -> Any:
    """Call a registered function. Dynamo leaves this to the tracers after it, which see the operator."""
    inputs: list[Any] = []
    try:
        usual, static = (_never, _STATIC[name]) if name in _STATIC else _LIBRARY_FLOATS
        templates = [
            template_of(value, inputs, _always if key in static else usual)
            for key, value in (*enumerate(args), *keywords.items())
        ]
        for first in inputs:
            if type(first) is not float:
                break
        else:
            return _without_tensors(name, args, keywords)
        positional = "sequence", "tuple", *templates[: len(args)]
        named = "dict", tuple(keywords), *templates[len(args) :]
        formula = formula_of(name, positional, named, is_autocast(first))
        layout = layout_of(formula, inputs)
    except tuple(TRANSLATIONS) as error:
        raise translated(error) from None
    return unflatten(layout.structure, apply(formula, inputs, layout, overwrites))


def is_autocast(tensor: torch.Tensor) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def _always(value: float) -> bool:
    return True


def _never(value: float) -> bool:
    return False


def _without_tensors(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Inside another tedsl function, the arguments are that one's tensors."""
    if not any(isinstance(leaf, Tensor) for leaf in leaves((args, keywords))):
        raise DTypeError(f"{name.rpartition('.')[2]} needs a torch.Tensor among its arguments")
    return FUNCTIONS[name](*args, **keywords)
