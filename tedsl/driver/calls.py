"""Sort the arguments of a jitted function into arrays, run-time scalars and constants."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.driver.pytree import Branch, flatten, leaf_names
from tedsl.errors import DTypeError, ShapeError
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Tensor
from tedsl.runtime.arrays import dtype_name, host_view, is_array, is_on_gpu


class Array(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]
    on_gpu: bool = False


class Scalar(NamedTuple):
    """A float whose value the kernel receives at each call."""


class Constant(NamedTuple):
    key: tuple[type, Any]
    may_change: bool = False
    """Whether the same object may have another key at the next call."""


class Symbol(NamedTuple):
    """A tensor or an expression: the function is being called inside another trace."""

    value_id: int


Kind = Array | Scalar | Constant | Symbol


class Argument(NamedTuple):
    name: str
    structure: Branch | None
    leaf_count: int
    donated: bool


class Call(NamedTuple):
    arguments: tuple[Argument, ...]
    keywords: tuple[str, ...]
    """The names under which the last arguments were passed."""
    leaves: list[Any]
    kinds: list[Kind]
    """One for each leaf."""

    @property
    def inputs(self) -> list[Any]:
        """The leaves that the kernel receives."""
        return [
            leaf for leaf, kind in zip(self.leaves, self.kinds, strict=True) if type(kind) is not Constant
        ]

    @property
    def default_target(self) -> str:
        """The target that runs where the arrays are, with cuBLAS if the process has it anyway."""
        if not any(isinstance(kind, Array) and kind.on_gpu for kind in self.kinds):
            return "llvm"
        from tedsl.runtime.cuda import cublas

        return "cuda -libs=cublas" if cublas.is_loaded() else "cuda"


class Convention:
    """The names of a function's parameters, and which of them are static or donated."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnames: str | Iterable[str],
        donate_argnums: int | Iterable[int],
    ) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *args, **keywords: None).parameters.values())
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        self.static = _several(static_argnames, str, "static_argnames")
        self.donated = _several(donate_argnums, int, "donate_argnums")

        names = [each.name for each in parameters]
        takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
        for name in self.static:
            if name not in names and not takes_any_keyword:
                raise ShapeError(f"static_argnames names {name!r}, but the parameters are {', '.join(names)}")
        for number in self.donated:
            if number < 0 or (number >= len(self._positional) and self._rest is None):
                raise ShapeError(
                    f"donate_argnums holds {number}, but the positional parameters, counted from 0, are "
                    f"{', '.join(self._positional)}"
                )
        self._donated_names = {self.name(number) for number in self.donated}

    def sort(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        leaves: list[Any] = []
        kinds: list[Kind] = []
        arguments = []
        for name, value in self._named(args, keywords):
            own: list[Any] = []
            structure = flatten(value, own)
            static = self._is_static(name)
            kinds += [_kind(*each, static) for each in zip(own, leaf_names(structure, name), strict=True)]
            leaves += own
            arguments.append(Argument(name, structure, len(own), name in self._donated_names))
        return Call(tuple(arguments), tuple(keywords), leaves, kinds)

    def static_floats(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the digits of the arguments that are floats, and constants of the kernel."""
        pairs = self._named(args, keywords)
        return tuple(value.hex() for name, value in pairs if type(value) is float and self._is_static(name))

    def _named(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [*zip(map(self.name, range(len(args))), args, strict=True), *keywords.items()]

    def _is_static(self, name: str) -> bool:
        return name in self.static or (self._rest in self.static and name.startswith(f"{self._rest}."))

    def name(self, position: int) -> str:
        if position < len(self._positional):
            return self._positional[position]
        return f"{self._rest or 'args'}.{position - len(self._positional)}"


def _several(value: Any, kind: type, option: str) -> tuple[Any, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    values = tuple(value) if many else () if value is None else (value,)
    if not all(type(each) is kind for each in values):
        raise DTypeError(f"{option} takes one {kind.__name__} or a sequence of them, not {value!r}")
    return values


def _kind(leaf: Any, name: str, static: bool) -> Kind:
    if isinstance(leaf, (Tensor, Expr)):
        return Symbol(id(leaf))
    if isinstance(leaf, (float, np.floating)):
        # By its digits: as keys, 0.0 equals -0.0 and NaN differs from itself.
        return Constant((type(leaf), float(leaf).hex())) if static else Scalar()
    if is_array(leaf) and not isinstance(leaf, (np.integer, np.bool_, np.str_)):
        if static:
            raise DTypeError(
                f"{name!r} is an array, which cannot be a constant; drop it from static_argnames"
            )
        return _array(leaf, name)
    if leaf is None or type(leaf) in (bool, int, str):
        return Constant((type(leaf), leaf))
    try:
        hash(leaf)
    except TypeError:
        raise DTypeError(
            f"{name!r} is neither an array nor a float, so it is a constant of the kernel, and must be "
            f"hashable, which this {type(leaf).__name__} is not; pass arrays in a tuple, a named tuple or a "
            "dict, and options in those or in a frozen dataclass"
        ) from None
    from tedsl.driver.state import state_of

    state = state_of(leaf, name)
    return Constant((type(leaf), state.key), state.may_change)


def _array(leaf: Any, name: str) -> Array:
    if is_on_gpu(leaf):
        from tedsl.runtime.cuda.kernel import describe

        described = describe(leaf)
        if described is not None:
            return Array(described[0], tuple(described[1]), on_gpu=True)
    view = host_view(leaf, f"argument {name!r}")
    return Array(dtype_name(view.dtype), view.shape)
