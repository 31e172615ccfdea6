"""What ``KERNEL ARG... --grad --target`` describes: a function, its traced program, and inputs for it."""

from __future__ import annotations

import argparse
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tedsl.autodiff import gradient, value_and_grad
from tedsl.cli.arguments import ArraySpec, parse_arguments
from tedsl.cli.examples import make_arrays
from tedsl.cli.functions import find_function, users_code
from tedsl.cli.output import UsageError
from tedsl.driver.build import build
from tedsl.driver.jit import Jitted, jit
from tedsl.driver.program import Program
from tedsl.driver.scheduling import auto_schedule
from tedsl.driver.targets import resolve_target
from tedsl.errors import BoundsError
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Expr, Role, Var
from tedsl.lang.declare import placeholder, size_var
from tedsl.lang.tensor import PlaceholderOp, Tensor
from tedsl.report.inspection import Inspection
from tedsl.runtime.records import records_path
from tedsl.runtime.records.store import Store
from tedsl.schedules.schedule import Schedule

_USUAL_SIZE = 256


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="a name from nn or ops, or file.py:function")
    parser.add_argument(
        "arguments",
        nargs="*",
        default=[],
        metavar="ARG",
        help="f32:4096,1000 or i64:n (add @LOW..HIGH for a range of values), a .npy file, or name=value",
    )
    parser.add_argument("--grad", action="store_true", help="add the gradient of the first floating array")
    parser.add_argument("--wrt", metavar="NAMES", help="add the gradients of these arguments, as in x,weight")
    parser.add_argument(
        "--memory-budget", metavar="BYTES", type=float, help="what intermediate tensors may take, as in 64e6"
    )
    parser.add_argument("--target", default="llvm", help='"llvm" (the default), "cuda" or "cuda -emulate"')


class Workload:
    """A named size stays symbolic unless ``name=value`` fixes it, and is ``usual_size`` in the arrays.

    A function of a file may also return ``(schedule, args)``. Then ``program`` and ``jitted`` are None.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        usual_size: int = _USUAL_SIZE,
        resized: Mapping[int, int] | None = None,
    ) -> None:
        # jit would go on with the default schedule, and the command would describe the wrong kernel.
        with Store(records_path()) as store:
            store.check()
        self.plain = self.function = find_function(options.kernel)
        """``function`` has the gradient that was asked for, and ``plain`` has not."""
        self.name: str = options.kernel.rpartition(":")[2].rpartition(".")[2]
        self._callers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
        self.target, self.memory_budget = resolve_target(options.target), options.memory_budget
        self.specs: dict[Tensor, ArraySpec] = {}
        self.jitted: Jitted | None = None
        self.program: Program | None = None
        self.differentiated: list[str] = []
        self.head: Tensor | None = None
        """The weights of a result that has axes, for its gradient."""
        self._usual_size, self._resized = usual_size, resized or {}
        self._named_sizes: dict[str, int | Var] = {}
        self._positional, self._named = self._bind(*parse_arguments(options.arguments))
        with users_code(f"{self.name} refused its arguments"):
            result = self.plain(*self._positional, **self._named)
        match result:
            case (Schedule() as schedule, list() | tuple() as args):
                if options.grad or options.wrt:
                    raise UsageError(f"{self.name} returns a finished schedule, so --grad cannot add to it")
                self.schedule, self.args = schedule, list(args)
                for each in args:
                    if isinstance(each, Tensor) and isinstance(each.op, PlaceholderOp):
                        self.specs.setdefault(each, ArraySpec(each.dtype, ()))
            case _:
                if options.grad or options.wrt:
                    self.function = self._with_gradient(result, options.wrt)
                self._trace()

    @cached_property
    def schedule(self) -> Schedule:
        assert self.program
        return self.program.schedule()

    @property
    def outputs(self) -> list[Tensor]:
        return [
            each for each in self.args if isinstance(each, Tensor) and not isinstance(each.op, PlaceholderOp)
        ]

    @cached_property
    def sizes(self) -> dict[Expr, int]:
        """The value that each symbolic size has in ``arrays``."""
        extents = [each for tensor in self.specs for each in tensor.shape] + self.args
        found = (size for each in extents if isinstance(each, Expr) for size in each.free)
        return {size: self._usual_size for size in found if size.role is Role.SIZE}

    @cached_property
    def arrays(self) -> dict[Tensor, np.ndarray]:
        """Valid values for every placeholder: the user's files, or made up."""
        return make_arrays(self.specs, self.outputs, self.sizes, self._is_finite)

    def inspection(self) -> Inspection:
        if self.program:
            found = Inspection.of(self.program, self.kernel_inputs)
        else:
            found = Inspection(self.schedule, self.args, self.target, self.name, self.kernel_inputs)
        # A library function has no line of the user's, and is given that of whatever started this command.
        found.foreign_files = self._callers
        return found

    def example_call(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments for ``function`` or ``jitted``, with arrays for the placeholders."""
        return self.substituted(self.arrays)

    def kernel_inputs(self, arrays: Mapping[Tensor, Any] | None = None) -> list[Any]:
        """Return what the kernel of ``schedule`` and ``args`` is called with."""
        arrays = self.arrays if arrays is None else arrays
        if self.jitted:
            positional, named = self.substituted(arrays)
            return self.jitted.kernel_inputs(*positional, **named)
        scalars = {each: self.sizes.get(each, 1.0 if each.dtype in FLOATS else 1) for each in self.args}
        outputs = set(self.outputs)
        return [
            arrays[each] if each in arrays else scalars[each] for each in self.args if each not in outputs
        ]

    def substituted(
        self, values: Mapping[Tensor, Any], plain: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        def real(value: Any) -> Any:
            if isinstance(value, list):
                return [real(each) for each in value]
            return values[value] if isinstance(value, Tensor) else value

        return real(self._positional), {
            name: real(value)
            for name, value in self._named.items()
            if not (plain and name == "head_gradient")
        }

    def _bind(self, positional: list[Any], named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Give the named sizes their values, and put placeholders in the place of the arrays."""
        signature = inspect.signature(self.plain)
        listed = (each if isinstance(each, list) else [each] for each in (*positional, *named.values()))
        extents = [extent for group in listed for spec in group for extent in getattr(spec, "shape", ())]
        for name in dict.fromkeys(each for each in extents if isinstance(each, str)):
            size = named.pop(name) if name in named and name not in signature.parameters else size_var(name)
            if not isinstance(size, Var) and (type(size) is not int or not 0 <= size <= 2**40):
                raise UsageError(f"the size {name} must be a whole number from 0 to 2**40")
            self._named_sizes[name] = size
        try:
            bound = signature.bind(*positional, **named)
        except TypeError as error:
            raise UsageError(f"{self.name}({', '.join(signature.parameters)}): {error}") from None
        names: list[str] = []
        for name, value in bound.arguments.items():
            is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}.{position}" for position in range(len(value))] if is_rest else [name]
        self._names = names[: len(bound.args)]
        return (
            [self._stand_in(value, name) for value, name in zip(bound.args, self._names, strict=True)],
            {name: self._stand_in(value, name) for name, value in bound.kwargs.items()},
        )

    def _stand_in(self, value: Any, name: str) -> Any:
        if isinstance(value, list):
            return [self._stand_in(each, f"{name}.{position}") for position, each in enumerate(value)]
        if not isinstance(value, ArraySpec):
            return value
        shape = [self._named_sizes[each] if isinstance(each, str) else each for each in value.shape]
        shape = [self._resized.get(each, each) if isinstance(each, int) else each for each in shape]
        tensor = placeholder(shape, value.dtype, name)
        self.specs[tensor] = value
        return tensor

    def _with_gradient(self, result: Any, names: str | None) -> Callable[..., Any]:
        floating = {tensor.name: tensor for tensor in self.specs if tensor.dtype in FLOATS}
        wanted = self.differentiated = list(dict.fromkeys(names.split(","))) if names else list(floating)[:1]
        first = result[0] if isinstance(result, list | tuple) and result else result
        if not wanted or not isinstance(first, Tensor) or first.dtype not in FLOATS:
            raise UsageError(f"{self.name} has no gradient: that needs a floating array in, and one out")
        for name in wanted:
            if name not in floating:
                raise UsageError(f"--wrt names {name!r}, but the floating arrays are {', '.join(floating)}")
        if first is result and not first.ndim and set(wanted) <= set(self._names):
            positions = tuple(map(self._names.index, wanted))
            return value_and_grad(self.plain, positions if len(positions) > 1 else positions[0])
        if first.ndim:
            self._named["head_gradient"] = self.head = placeholder(first.shape, first.dtype, "head_gradient")
            self.specs[self.head] = ArraySpec(first.dtype, ())
        return _with_product(self.plain, wanted)

    def _trace(self) -> None:
        with users_code(f"{self.name} refused its arguments"):
            self.jitted = jit(self.function, self.target, memory_budget=self.memory_budget)
            program = self.jitted.program(*self._positional, **self._named)
        if not program.outputs:
            raise UsageError(f"{self.name} returns no tensor, so there is nothing to compile")
        self.program, self.args = program, program.args

    def _is_finite(self, arrays: Mapping[Tensor, np.ndarray]) -> bool:
        on_this_cpu = self.program and self.target == resolve_target("llvm")
        kernel = (
            self.program.build()
            if self.program and on_this_cpu
            else build(auto_schedule(self.outputs), self.args)
        )
        try:
            results = kernel(*self.kernel_inputs(arrays))
        except BoundsError:
            return False
        listed = results if isinstance(results, tuple) else (results,)
        return all(np.isfinite(each).all() for each in listed)


def _with_product(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Return ``function`` with the gradients of its first result, weighted by ``head_gradient``."""

    @functools.wraps(function)
    def differentiated(*args: Any, head_gradient: Tensor | None = None, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        given = (each if isinstance(each, list) else [each] for each in (*args, *keywords.values()))
        tensors = {each.name: each for group in given for each in group if isinstance(each, Tensor)}
        first = result[0] if isinstance(result, list | tuple) else result
        return result, gradient(first, [tensors[name] for name in names], head_gradient)

    return differentiated
