"""The library code whose results depend only on its arguments, and so needs no guards."""

from __future__ import annotations

import collections
import sys
import threading
import types
from typing import Any

import numpy as np

RANDOM_NUMBER = (
    "the function draws a random number while it is traced, but a trace is reused and repeated at will; "
    "draw the number outside, and pass it as an argument"
)
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)})
CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque, types.MappingProxyType)
_PLAIN_CLASSES = {
    *(*ATOMS, *CONTAINERS, object, type, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, types.FunctionType, types.GenericAlias, types.UnionType),
    *(threading.local, type(threading.Lock()), type(threading.RLock())),
}
_PURE_PACKAGES = {
    "tedsl", "numpy", "ml_dtypes", "builtins", "math", "cmath", "operator", "itertools", "statistics",
    "fractions", "numbers", "bisect", "heapq", "re", "copy", "dataclasses", "contextlib", "typing", "abc",
    "enum", "warnings",
}  # fmt: skip
_EXCEPTIONS = {
    "builtins": {
        "open", "input", "eval", "exec", "globals", "locals", "vars", "dir", "getattr", "hasattr",
        "breakpoint", "__import__",
    },
    "numpy": {
        "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "NpzFile",
        "datetime64", "geterr", "get_printoptions", "poly1d",
    },
    "operator": {"attrgetter", "methodcaller"},
}  # fmt: skip
_PURE_NAMES = {
    "functools": {"reduce", "partial", "wraps", "update_wrapper"},
    "collections": {"namedtuple", "OrderedDict", "defaultdict", "deque"},
    "logging": {"debug", "info", "warning", "error", "exception", "critical", "log", "getLogger"},
    "torch": {"dtype", "device", "Size", "finfo", "iinfo", "Tensor", "Parameter", "Module", "is_tensor"},
    "types": {"SimpleNamespace"},
}
_INSPECTORS = {
    *("type", "isinstance", "str", "repr", "ascii", "format", "hash", "id", "set", "frozenset", "callable"),
    *("isscalar", "isrealobj", "result_type", "suppress", "defaultdict", "is_tensor"),
}


def is_pure(value: Any) -> bool:
    """Whether a function or a class gives the same for the same arguments."""
    module, name = _origin(value)
    package = module.partition(".")[0].lstrip("_")
    if package in _PURE_PACKAGES:
        return name not in _EXCEPTIONS.get(package, ()) and not module.startswith("numpy.random")
    return name in _PURE_NAMES.get(package, ()) or is_torch_operator(value)


def is_plain_class(kind: type) -> bool:
    """Whether the methods that ``kind`` itself defines read nothing that changes, but a container's items."""
    if kind in _PLAIN_CLASSES or (issubclass(kind, BaseException) and kind.__module__ == "builtins"):
        return True
    return kind.__module__ != "builtins" and is_pure(kind) and not hasattr(kind, "__next__")


def is_value_class(kind: type) -> bool:
    """Whether its operators and conversions are pure, though a method such as ``read_text`` may not be."""
    return kind.__module__.partition(".")[0] in ("pathlib", "datetime", "logging")


def is_torch_operator(value: Any) -> bool:
    """Whether ``value`` computes on PyTorch's tensors, in a way that a ``TorchFunctionMode`` sees."""
    module, _ = _origin(value)
    in_c = str(getattr(value, "__qualname__", "")).startswith("_VariableFunctionsClass.")
    return in_c or module in ("torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._linalg")


def is_inspector(value: Any) -> bool:
    """Whether a pure function tells a symbol from the number that it stands for, without an error."""
    return _origin(value)[1] in _INSPECTORS


def torch_class(name: str) -> Any:
    """Return ``Tensor`` or a class of ``torch.nn`` for ``isinstance``, without importing PyTorch."""
    return getattr(sys.modules.get("torch" if name == "Tensor" else "torch.nn"), name, ())


def _origin(value: Any) -> tuple[str, str]:
    if isinstance(value, types.FunctionType):  # A wrapper may have copied another function's names.
        return str(value.__globals__.get("__name__")), value.__code__.co_name
    if isinstance(value, np.ufunc):  # One from `frompyfunc` calls Python.
        return "unknown" if value.__name__.endswith("(vectorized)") else "numpy", value.__name__
    owner = getattr(value, "__objclass__", value)
    return str(getattr(owner, "__module__", None)), str(getattr(owner, "__name__", ""))
