"""Sort the arguments of a jitted function into arrays, run-time scalars and constants."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.driver.purity import ATOMS, torch_class
from tedsl.driver.pytree import Branch, flatten, leaf_names
from tedsl.errors import DTypeError, ShapeError
from tedsl.ir.expr import Expr, Var
from tedsl.lang.tensor import Tensor
from tedsl.runtime.arrays import dtype_name, host_view, is_array, is_on_gpu


class Array(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]
    on_gpu: bool = False
    axes: tuple[int, ...] = ()
    """How to transpose it, if ``shape`` is that of its memory."""
    widened: bool = False
    """Whether the function gets it as float32."""


class Scalar(NamedTuple):
    """A float whose value the kernel receives at each call."""


class Constant(NamedTuple):
    key: tuple[type, Any]


class Integer(NamedTuple):
    """An integer argument, in a trace that has a size variable for it."""

    variable: Var


class Symbol(NamedTuple):
    """A tensor or an expression: the function is being called inside another trace."""

    value_id: int


Kind = Array | Scalar | Constant | Integer | Symbol
FLOAT_TYPES = (float, np.floating)


class Described:
    """A leaf whose kind the caller has already worked out."""

    def __init__(self, value: Any, kind: Kind) -> None:
        self.value, self.kind = value, kind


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
    def objects(self) -> tuple[Any, ...]:
        """The keys of the constants that have attributes or code, which guards must watch."""
        return tuple([kind.key for kind in self.kinds if type(kind) is Constant and kind.key[0] not in ATOMS])

    @property
    def identities(self) -> list[Any]:
        """The objects whose identities are in those keys."""
        found: list[Any] = []
        for leaf, kind in zip(self.leaves, self.kinds, strict=True):
            if type(kind) is Constant:
                constant_key(leaf, found)
        return found

    @property
    def classes(self) -> list[type]:
        """The classes of the named tuples, which may have methods."""
        branches = [each.structure for each in self.arguments]
        for branch in branches:
            branches += branch.children if branch else ()
        return [branch.kind for branch in branches if branch and hasattr(branch.kind, "_fields")]

    @property
    def default_target(self) -> str:
        return default_target(any(isinstance(kind, Array) and kind.on_gpu for kind in self.kinds))


def default_target(on_gpu: bool) -> str:
    """Return the target that runs where the arrays are, with cuBLAS if the process has it anyway."""
    if not on_gpu:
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
            leaves += [each.value if type(each) is Described else each for each in own]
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


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _several(value: Any, kind: type, option: str) -> tuple[Any, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    values = tuple(value) if many else () if value is None else (value,)
    if not all(type(each) is kind for each in values):
        raise DTypeError(f"{option} takes one {kind.__name__} or a sequence of them, not {value!r}")
    return values


def _kind(leaf: Any, name: str, static: bool) -> Kind:
    if type(leaf) is Described:
        return leaf.kind
    if isinstance(leaf, (Tensor, Expr)):
        return Symbol(id(leaf))
    if isinstance(leaf, FLOAT_TYPES):
        return Constant(constant_key(leaf, [])) if static else Scalar()
    if is_array(leaf) and not isinstance(leaf, (np.integer, np.bool_, np.str_)):
        if static:
            raise DTypeError(
                f"{name!r} is an array, which cannot be a constant; drop it from static_argnames"
            )
        return array_kind(leaf, f"argument {name!r}")
    if not can_be_constant(leaf):
        raise DTypeError(
            f"{name!r} is neither an array nor a float, so it is a constant, and must be hashable or have "
            f"attributes, unlike this {type(leaf).__name__}; pass a tuple, a list, a dict or a frozenset"
        )
    return Constant(constant_key(leaf, []))


def can_be_constant(value: Any) -> bool:
    return type(value).__hash__ is not None or hasattr(value, "__dict__") or hasattr(value, "__slots__")


def constant_key(value: Any, identities: list[Any]) -> tuple[type, Any]:
    """Return a key: the value of what cannot change, and else its identity, noted in ``identities``."""
    kind = type(value)
    if isinstance(value, FLOAT_TYPES):
        return kind, float(value).hex()  # As keys, 0.0 equals -0.0 and NaN differs from itself.
    if kind in ATOMS or isinstance(value, (np.number, np.bool_, np.str_, np.dtype)):
        return kind, repr(value) if kind is complex else value
    options = getattr(kind, "__dataclass_params__", None)
    fields = getattr(kind, "__dataclass_fields__", {})
    if options and options.frozen and options.eq and getattr(value, "__dict__", {}).keys() <= fields.keys():
        parts: Iterable[Any] = [getattr(value, name, None) for name in fields]
    elif kind is types.MethodType:
        parts = value.__func__, value.__self__
    elif kind in (tuple, frozenset) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        parts = value
    elif kind.__module__ == "torch" and kind.__name__ in ("device", "Size"):
        return kind, repr(value)
    else:
        identities.append(value)
        return kind, id(value)
    return kind, tuple([constant_key(each, identities) for each in parts])


def array_kind(leaf: Any, label: str) -> Array:
    if isinstance(leaf, torch_class("Tensor")):  # It may be a wrapper, with no memory of its own.
        # Under torch.jit.trace, sizes are tensors.
        shape = tuple([int(n) if isinstance(n, torch_class("Tensor")) else n for n in leaf.shape])
        return Array(str(leaf.dtype).removeprefix("torch."), shape, leaf.is_cuda)
    if is_on_gpu(leaf):
        from tedsl.runtime.cuda.kernel import describe

        described = describe(leaf)
        if described is not None:
            return Array(described[0], tuple(described[1]), on_gpu=True)
    view = host_view(leaf, label)
    return Array(dtype_name(view.dtype), view.shape)
