"""Record what a traced function computes with PyTorch, such as ``self.weight.T``, to repeat it at each call.

The results then follow the parameters as they are trained, and autograd sees how they were made.
"""

from __future__ import annotations

import contextlib
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tedsl.driver.effects import refuse_ignored_no_grad
from tedsl.driver.purity import RANDOM_NUMBER
from tedsl.driver.pytree import Branch, flatten, unflatten
from tedsl.errors import DTypeError, TedslError, located
from tedsl.lang.tensor import Tensor, next_serial

_METADATA = {
    *("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "size", "dim", "numel", "__len__"),
    *("is_floating_point", "__hash__"),
}
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("normal", "bernoulli", "multinomial", "poisson", "normal_", "uniform_", "bernoulli_", "random_"),
}
_IN_PLACE = {
    f"__{name}__"
    for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
} | {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


class _Result:
    """Stands for the tensor with this number, among all that the recorded calls return."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Call(NamedTuple):
    function: Callable[..., Any]
    structure: Branch | None
    leaves: list[Any]
    results: list[Any]
    """The shape, dtype and device of each."""


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._results: dict[int, tuple[_Result, torch.Tensor]] = {}
        self._count = 0
        self._is_paused, self._can_repeat = False, True
        self.has_effects = False
        """Whether a tensor or a generator has changed."""
        self._has_gradients = torch.is_grad_enabled()
        self._switches: list[int] = []
        """The serial numbers at which autograd was turned off, on again, and so on."""

    def refuse_ignored_no_grad(self, outputs: Sequence[Tensor], differentiable: bool) -> None:
        if self._switches:
            refuse_ignored_no_grad(
                outputs, differentiable, lambda op: bisect(self._switches, op.serial) % 2 == 1
            )

    @contextlib.contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        earlier, self._is_paused = self._is_paused, paused
        try:
            yield
        finally:
            self._is_paused = earlier

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if writes and any(isinstance(each, Tensor) for each in args):
            # After a `TypeError`, Python would go on to put a tedsl tensor in the variable.
            message = "a traced function only reads the tensors that it uses; return the new value instead"
            raise TedslError(located(f"{message} of updating one in place"))
        result = _run(function, args, kwargs)
        if name == "_set_grad_enabled" and self._has_gradients and args[0] == len(self._switches) % 2:
            self._switches.append(next_serial())
        if self._is_paused or name in _METADATA or result is NotImplemented:
            return result
        if name in _RANDOM and kwargs.get("generator") is None:
            raise DTypeError(located(RANDOM_NUMBER))
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        tensors = _tensors(result)
        given = {key for key, value in kwargs.items() if value is not False and value is not None}
        self.has_effects |= writes or bool(given & {"out", "inplace", "generator"})
        if self.has_effects or not tensors:
            self._can_repeat = False  # Python has seen a value, or a tensor has changed.
        elif self._can_repeat:
            self._calls.append(_Call(function, structure, self._numbered(leaves), _described(tensors)))
            for each in tensors:
                self._results[id(each)] = _Result(self._count), each
                self._count += 1
        return result

    def replay(self, values: Sequence[Any]) -> Callable[[], Sequence[Any] | None] | None:
        """Return what computes ``values`` anew, or gives ``None`` when a shape has changed."""
        calls, wanted = self._calls, self._numbered(values)

        def replay() -> Sequence[Any] | None:
            results: list[torch.Tensor] = []
            for function, structure, leaves, expected in calls:
                args, keywords = unflatten(structure, _filled(leaves, results))
                tensors = _tensors(_run(function, args, keywords))
                if _described(tensors) != expected:
                    return None
                results += tensors
            return _filled(wanted, results)

        return replay if self._can_repeat else None

    def _numbered(self, values: Sequence[Any]) -> list[Any]:
        return [self._results[id(each)][0] if id(each) in self._results else each for each in values]


def _run(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """A recording and its replay call from one line, since ``torch.jit.trace`` compares two runs' lines."""
    return function(*args, **keywords)


def _filled(values: Sequence[Any], results: Sequence[torch.Tensor]) -> list[Any]:
    return [results[each.number] if type(each) is _Result else each for each in values]


def _tensors(result: Any) -> list[torch.Tensor]:
    values = list(result) if isinstance(result, tuple | list) else [result]
    return values if all(isinstance(each, torch.Tensor) for each in values) else []


def _described(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [(each.shape, each.dtype, each.device) for each in tensors]
