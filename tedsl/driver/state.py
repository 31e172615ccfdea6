"""Find all the Python state that a function can read, and guard it.

The search follows each access path in the function's bytecode, and in that of the functions it reaches. An
object at the end of a path *escapes*: any of that code may get hold of it, so each attribute name in that
code counts as read from it, and so do its special methods. On meeting anything else, such as a clock or a
file, the search gives up, and the function has to be traced at every call.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tedsl.driver.bytecode import CONSTRUCTORS, IN_PLACE, Path, reads_of
from tedsl.driver.guards import MISSING, Guards
from tedsl.driver.purity import (
    ATOMS,
    CONTAINERS,
    is_inspector,
    is_plain_class,
    is_pure,
    is_torch_operator,
    is_value_class,
    torch_class,
)
from tedsl.ir.expr import Expr
from tedsl.lang.tensor import Operation, Tensor

LARGEST_COMPARED = 4 << 20
"""Python may have computed on a NumPy array, so its bytes are guarded. Past this, a trace is as quick."""
_CachedProperty = functools.cached_property  # noqa: TID251
_MOST_STEPS = 5_000
_MOST_IDLE_STEPS = 200
_ONLY_BY_NAME = {
    *IN_PLACE.values(),
    *(*CONSTRUCTORS, "__init_subclass__", "__subclasshook__", "__del__", "__dir__", "__sizeof__"),
    *("__setattr__", "__delattr__", "__setitem__", "__delitem__", "__set_name__", "__annotate_func__"),
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__replace__"),
}
"""The special methods that merely using an object does not call."""
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "rotate", "reverse"),
    *("pop", "popleft", "popitem", "remove", "clear"),
}
_REFLECTION = {"__getattribute__", "__globals__", "__closure__", "__subclasses__"}
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_FIELD_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(Path)["name"]))
"""The last is that of a named tuple's fields."""
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class State(NamedTuple):
    unchanged: Callable[[], bool] | None
    """Whether the function would still read the same. ``None`` if that cannot be told."""
    guard_count: int
    inspects: bool
    """Whether the function might tell a symbol from a number, other than by an error."""
    uses_torch: bool
    tensors: tuple[Any, ...]
    """Those of PyTorch that it can reach."""
    watched: frozenset[int | str]
    """The identities of the objects that it can reach, and the names that it looks up on them."""
    arrays: frozenset[int]
    """The identities of the NumPy arrays that own the memory of those that it can reach."""
    generators: tuple[Any, ...]
    """The generators of random numbers that it can reach."""
    has_effects: bool
    """Whether it may assign to what it can reach, or advance an iterator, so that each run counts."""
    restore: Callable[[Callable[[Any], bool]], list[str]]
    """Puts back what it reads wherever the value now passes a test, and returns the names."""


def state_of(
    function: Any, args: Sequence[Any] = (), others: Iterable[Any] = (), weak: Sequence[Any] = ()
) -> State:
    """Guard what ``function(*args)`` can read, also through ``others``, without keeping ``weak`` alive."""
    search = _Search({id(each): weakref.proxy(each) for each in weak})
    for each in weak:  # This guard fails once the object is gone, and its identity may be another's.
        search.evaluate(each, "__class__")
    search.call(function, tuple(args))
    search.escape(*others)
    search.finish()
    return State(
        search.guards.compile() if search.complete else None,
        len(search.guards),
        search.inspects or search.has_effects or not search.complete,
        search.uses_torch or not search.complete,
        tuple(search.tensors),
        search.guards.watched() | {key[0] for key in search.seen},
        frozenset(search.arrays),
        tuple(search.generators),
        search.has_effects,
        search.guards.restore,
    )


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class _Search:
    def __init__(self, proxies: Mapping[int, Any]) -> None:
        self.guards, self.proxies = Guards(), proxies
        self.complete, self.inspects, self.uses_torch, self.has_effects = True, False, False, False
        self.tensors: list[Any] = []
        self.arrays: set[int] = set()
        self.generators: list[Any] = []
        self.names: set[str] = set()
        self.pending: list[tuple[Any, ...]] = []
        """Methods with their arguments, which `functools.partial` would not take as mere values."""
        self.seen: dict[tuple[int, ...], Any] = {}
        self.escaped: list[tuple[Any, set[str]]] = []
        """Each object with attributes, and the names that have been looked up on it."""

    def finish(self) -> None:
        steps = _MOST_STEPS
        while steps:
            # Once there can be no guards, only the nearest arrays and generators are still of use.
            steps = steps - 1 if self.complete else min(steps - 1, _MOST_IDLE_STEPS)
            if not self.pending:
                self.pending = [
                    (self.look_up, owner, self.names - done, done)
                    for owner, done in self.escaped
                    if not self.names <= done
                ]
            if not self.pending:
                return
            method, *arguments = self.pending.pop(0)
            method(*arguments)
        self.complete = False

    def is_new(self, *values: Any) -> bool:
        key = tuple(map(id, values))
        return key not in self.seen and self.seen.setdefault(key, values) is values

    def escape(self, *values: Any) -> None:
        for value in values:
            if type(value) not in ATOMS and value is not MISSING and self.is_new(value):
                self.pending.append((self.visit, value))

    def call(self, callee: Any, args: tuple[Any, ...]) -> None:
        """Follow a call, whose first arguments are ``args``."""
        kind = type(callee)
        if kind is types.MethodType:
            self.call(callee.__func__, (callee.__self__, *args))
        elif kind is functools.partial:
            self.escape(callee.keywords)
            self.call(callee.func, (*callee.args, *args))
        elif kind is types.FunctionType:
            if self.is_new(self, callee, *args):
                self.pending.append((self.run, callee, args))
        elif kind.__module__.startswith("tedsl.") and "__wrapped__" in _own_attributes(callee):
            self.call(callee.__wrapped__, args)
        else:
            self.escape(callee, *args)

    def run(self, function: types.FunctionType, args: tuple[Any, ...]) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if self.is_library(function):
            # It may wrap a function of the user's. What a logger holds has no say in a result.
            self.escape(
                *args[function.__module__ == "logging" :],
                *filter(_may_hold_code, map(_cell_contents, cells.values())),
            )
            return
        reads = reads_of(code)
        self.names |= reads.attributes
        self.complete &= reads.attributes.isdisjoint(_REFLECTION)
        self.inspects |= reads.inspects
        self.has_effects |= reads.has_effects
        self.evaluate(function, "__code__")
        if code.co_argcount and function.__defaults__:
            self.escape(self.evaluate(function, "__defaults__"))
        if function.__kwdefaults__:
            self.escape(self.evaluate(function, "__kwdefaults__"))
        builtins = cast(Any, function).__builtins__
        bound = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False))
        self.escape(*args[len(bound) :])
        if "super" in code.co_names:
            self.escape(*args[:1])
        for path in reads.paths:
            if path.scope == "import":
                self.imported(path.name, function.__globals__.get("__package__"))
            elif path.scope == "global":
                value = self.item(function.__globals__, path.name)
                self.follow(self.item(builtins, path.name) if value is MISSING else value, path)
            elif path.name in bound:
                self.follow(bound[path.name], path)
            elif path.name in cells and path.name != "__class__":
                value = _cell_contents(cells[path.name])
                self.guards.cell(cells[path.name], value)
                self.follow(value, path)

    def is_library(self, value: Any) -> bool:
        if not is_pure(value):
            return False
        self.inspects |= is_inspector(value)
        self.uses_torch |= is_torch_operator(value)
        if value is type or getattr(value, "__name__", "") == "replace":
            self.names |= CONSTRUCTORS
        return True

    def imported(self, name: str, package: str | None) -> None:
        name = importlib.util.resolve_name(name, package) if package else name
        modules = [self.item(sys.modules, each) for each in (name, name.partition(".")[0])]
        self.escape(*modules)

    def follow(self, value: Any, path: Path) -> None:
        for position, (kind, key) in enumerate(path.steps):
            if kind == "item" and type(value) is dict:
                value = self.item(value, key)
            elif (kind, key) == ("attribute", "append") and type(value) is list:
                return  # A log of what was traced is not read.
            elif kind == "attribute" and self.has_plain_attribute(value, key):
                value = self.evaluate(value, key)
            else:
                self.has_effects |= kind == "attribute" and key in _MUTATORS and isinstance(value, CONTAINERS)
                if kind == "attribute" and self.call_member(value, key):
                    value, position = MISSING, position + 1
                self.names.update(step.key for step in path.steps[position:] if step.kind == "attribute")
                break
        self.escape(value)

    def has_plain_attribute(self, owner: Any, name: str) -> bool:
        """Whether to guard the attribute by getting it, which may run a ``__getattr__``."""
        if owner is MISSING or type(owner) in ATOMS or isinstance(owner, _arrays()):
            return False
        if isinstance(owner, type | types.ModuleType):
            return True
        member = _member(type(owner), name)
        if isinstance(member, (types.FunctionType, _CachedProperty, *_C_METHODS)):
            return name in _own_attributes(owner)
        return not isinstance(member, property)

    def call_member(self, owner: Any, name: str) -> bool:
        """Follow a method or a property that is written in Python, to which ``owner`` need not escape."""
        kind = type(owner)
        member = _member(kind, name)
        function = _getter(member)
        if type(function) is not types.FunctionType or isinstance(owner, _arrays()):
            return False
        self.evaluate(owner, "__class__")
        self.evaluate(kind, name)
        if hasattr(owner, "__dict__"):
            self.guards.absent(self.evaluate(owner, "__dict__"), [name])
        self.call(function, (owner,))
        return True

    def item(self, mapping: Mapping[Any, Any], key: Any) -> Any:
        value = mapping.get(key, MISSING)
        self.guards.item(mapping, key, value)
        return value

    def evaluate(self, owner: Any, name: str) -> Any:
        try:
            value = getattr(owner, name, MISSING)
        except Exception:
            self.complete = False
            return MISSING
        self.guards.attribute(self.proxies.get(id(owner), owner), name, value)
        return value

    def visit(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, _arrays()):
            self.array(value)
        elif kind in (types.MethodType, functools.partial):
            self.call(value, ())
        elif kind is types.FunctionType:
            self.call(value, ())
            if not is_pure(value):
                self.escaped.append((value, set()))
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType, *_C_METHODS):
            owner = getattr(value, "__self__", None)
            if owner is None or isinstance(owner, types.ModuleType) or is_torch_operator(value):
                self.complete &= self.is_library(value) and value.__name__ not in _REFLECTION
            else:
                # A function of an extension module may be bound to a mere handle.
                self.complete &= hasattr(owner, value.__name__)
                self.names.add(value.__name__)
                self.escape(owner)
        elif kind is slice:
            self.escape(value.start, value.stop, value.step)
        elif isinstance(value, types.ModuleType):
            self.escaped.append((value, set()))
            self.escape(vars(value).get("__getattr__"))
        elif not isinstance(value, type) or not self.is_library(value):
            self.instance(value)

    def array(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self.arrays.add(id(owner_of(value)))
            if value.nbytes > LARGEST_COMPARED or value.dtype.hasobject or type(value) is not np.ndarray:
                self.complete = False
            else:
                self.guards.elements(value)
                self.guards.equal_attribute(value, "shape")
                self.guards.equal_attribute(value, "dtype")
        elif isinstance(value, torch_class("Tensor")):
            self.uses_torch = True
            self.tensors.append(value)
            for name in "shape", "dtype", "device":
                self.guards.equal_attribute(value, name)
            if vars(value):
                self.escaped.append((value, set()))

    def instance(self, value: Any) -> None:
        """Let an object or a class escape."""
        kind, own = type(value), _own_attributes(value)
        self.has_effects |= hasattr(kind, "__next__") and not isinstance(value, io.IOBase)
        if isinstance(value, _generators()):
            self.generators.append(value)
            self.complete = False
            return
        if value is os.environ:
            self.contents(vars(value)["_data"])
            return
        if isinstance(value, CONTAINERS):
            self.contents(value)
            if kind in CONTAINERS:
                return
        if isinstance(value, torch_class("Module")):
            self.names.add("forward")
            self.escape(*(own.get(name) for name in _MODULE_HOOKS))
            hooks = vars(sys.modules["torch.nn.modules.module"])
            self.escape(*(hooks.get(f"_global{name}") for name in _MODULE_HOOKS))
        elif kind.__module__.startswith("tedsl."):
            if "__wrapped__" in own:
                self.call(value, ())
            elif not isinstance(value, Operation):
                self.escape(*filter(_may_hold_code, own.values()))
                self.escaped.append((value, set()))
            return
        elif kind.__module__.partition(".")[0] == "numpy":
            is_function = kind.__name__ in ("ufunc", "_ArrayFunctionDispatcher") and self.is_library(value)
            self.complete &= is_function or isinstance(value, np.dtype | np.finfo | np.iinfo | np.str_)
            return
        classes = [each for each in self.classes(value) if not is_value_class(each)]
        names = {name for each in classes for name, member in vars(each).items() if _is_special(name, member)}
        names |= CONSTRUCTORS if isinstance(value, type) else set(getattr(kind, "__dataclass_fields__", ()))
        if kind is types.SimpleNamespace:
            names.add("__dict__")  # Its text and its comparisons are written in C.
        self.evaluate(value, "__class__")
        self.escaped.append((value, done := set[str]()))
        self.look_up(value, names, done)

    def contents(self, container: Any) -> None:
        if len(container) > _MOST_STEPS:
            self.complete = False
            return
        base: Any = next(each for each in CONTAINERS if isinstance(container, each))
        is_mapping = base in (dict, types.MappingProxyType)
        self.inspects |= hasattr(container, "__missing__")
        self.escape(
            getattr(container, "default_factory", None) if hasattr(container, "__missing__") else None
        )
        if base in (dict, list):
            self.guards.remember_items(container, base.copy(container))
        for view in (container, base.values(container)) if is_mapping else (container,):
            items = tuple(view)
            if base not in (tuple, frozenset):
                self.guards.contents(view, items)
            self.escape(*items)

    def classes(self, value: Any) -> list[type]:
        """Return the classes in which attributes of ``value`` are looked up, but for plain ones."""
        if isinstance(value, (types.ModuleType, *_arrays())):
            return []
        own = value.__mro__ if isinstance(value, type) else ()
        is_module = isinstance(value, torch_class("Module"))
        return [
            each
            for each in (*own, *type(value).__mro__)
            if not is_plain_class(each) or (is_module and each.__module__.startswith("tedsl."))
        ]

    def look_up(self, owner: Any, names: set[str], done: set[str]) -> None:
        """Follow each of ``names`` in every namespace of an escaped object, since ``super`` skips some."""
        done |= names
        namespaces: list[Mapping[str, Any]] = []
        if not isinstance(owner, type) and hasattr(owner, "__dict__"):
            namespaces.append(own := self.evaluate(owner, "__dict__"))
            self.escape(own if "__dict__" in names else None)
            if isinstance(owner, torch_class("Module")):
                namespaces += [self.item(own, each) for each in _MODULE_MEMBERS]
        if "__class__" in names:
            self.escape(type(owner))
        if "__match_args__" in names:
            self.names.update(getattr(type(owner), "__match_args__", ()))
        for namespace in namespaces:
            self.guards.absent(namespace, names - namespace.keys())
            self.escape(*(self.item(namespace, name) for name in sorted(names & namespace.keys())))
        classes = self.classes(owner)
        if isinstance(owner, torch_class("Module")):  # Only its special methods are known.
            ordinary = {name for name in names if not name.startswith("__")}
            self.members(owner, torch_class("Module"), ordinary - {"forward"})
        for each in classes:
            self.members(owner, each, names)

    def members(self, owner: Any, kind: type, names: set[str]) -> None:
        namespace = vars(kind)
        self.guards.absent(namespace, names - namespace.keys())
        is_instance = kind in type(owner).__mro__
        for name in sorted(names & namespace.keys()):
            member = self.item(namespace, name)
            if isinstance(member, classmethod):
                self.call(member.__func__, (type(owner) if is_instance else owner,))
            elif isinstance(member, staticmethod):
                self.call(member.__func__, ())
            elif isinstance(function := _getter(member), types.FunctionType):
                self.call(function, (owner,) if is_instance else ())
                self.escape(
                    member.fset if isinstance(member, property) and "__setattr__" in self.names else None
                )
            elif isinstance(member, (types.BuiltinFunctionType, *_C_METHODS)):
                self.complete = False
            elif hasattr(type(member), "__get__") and not callable(member) and is_instance:
                self.escape(self.evaluate(owner, name))
            elif not isinstance(member, _FIELD_DESCRIPTORS):
                self.escape(member)


def _arrays() -> tuple[Any, ...]:
    """The kinds of array, of which a symbolic tensor, a NumPy scalar and one of JAX cannot change."""
    of_jax = getattr(sys.modules.get("jax"), "Array", ())
    return np.ndarray, torch_class("Tensor"), Tensor, Expr, np.number, np.bool_, of_jax


def _generators() -> tuple[Any, ...]:
    of_numpy = [getattr(sys.modules.get("numpy.random"), name, ()) for name in ("RandomState", "Generator")]
    return random.Random, *of_numpy


def _own_attributes(value: Any) -> Mapping[str, Any]:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def _member(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), MISSING)


def _getter(member: Any) -> Any:
    if isinstance(member, _CachedProperty):
        return member.func
    return member.fget if isinstance(member, property) else member


def _is_special(name: str, member: Any) -> bool:
    """Whether Python may call ``member`` unasked. Those that a dataclass generates read only its fields."""
    if not name.startswith("__") or name in _ONLY_BY_NAME or not callable(_getter(member)):
        return False
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    return not (
        name in ("__repr__", "__eq__", "__hash__") and code and code.co_qualname.startswith("__create_fn__")
    )


def _may_hold_code(value: Any) -> bool:
    return callable(value) or type(value).__module__.startswith("tedsl.")


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
