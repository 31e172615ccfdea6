"""Tensors, and the operations that define them."""

from __future__ import annotations

import contextvars
import functools
import itertools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

from tedsl.errors import DTypeError, Location, RunTimeValueError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.array_protocols import RefusesOtherLibraries
from tedsl.ir.cached import cached_property
from tedsl.ir.dtypes import BITS, INTEGERS, DTypeName, parse_dtype
from tedsl.ir.expr import ZERO, Axis, Expr, Has, Range, Read, Reduce
from tedsl.ir.foreign import Foreign
from tedsl.ir.members import Members
from tedsl.ir.walk import reads

Extent: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Extent, ...]

next_serial = itertools.count().__next__
"""Returns a number above those of all operations so far, and below those of all later ones."""
_LONGEST_FORMULA = 400
_DTYPE_NAMES = {name: DTypeName(name) for name in BITS}

IN_FORMULA = contextvars.ContextVar("IN_FORMULA", default=False)
"""Whether a compute's function is running. There ``x[-1]`` is out of bounds; elsewhere it is NumPy's."""
CAPTURE: contextvars.ContextVar[Callable[[Any], Tensor | None] | None] = contextvars.ContextVar(
    "CAPTURE", default=None
)
"""While a function is traced, what makes a tensor of an array that it uses. Elsewhere that is a mistake."""
UPDATES: contextvars.ContextVar[Any] = contextvars.ContextVar("UPDATES", default=None)
"""While a function is traced, its ``lang.updates.Updates``."""


class SizeCondition(NamedTuple):
    """What must hold of the sizes for a read to stay inside its tensor.

    ``read`` is the one at stake: a scan, whose updates skip the first steps, proves it anew.
    """

    condition: Expr
    message: str
    read: Read | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation:
    """A node of the dataflow graph. It defines one tensor for each of ``dtypes``, all of one shape.

    ``summary`` holds the function and the operands of a result, such as a gradient, whose stages depend on
    which extents are known. ``jit`` compares traces by it.
    """

    name: str
    shape: Shape
    dtypes: tuple[str, ...]
    tag: str = ""
    location: Location | None = None
    conditions: tuple[SizeCondition, ...] = ()
    summary: tuple[str, tuple[Any, ...]] | None = None
    serial: int = field(default_factory=next_serial)

    def __post_init__(self) -> None:
        for name in self.__dict__.keys() & ("axis", "reduce_axis"):
            self.__dict__[name] = Members(self.__dict__[name])

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, index) for index in range(len(self.dtypes)))

    def revised(self, **changes: Any) -> Self:
        """Return a new operation like this one. It has the same axes, and so must take this one's place."""
        return replace(self, **{"serial": next_serial(), "summary": None, **changes})

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    @property
    def num_outputs(self) -> int:
        return len(self.dtypes)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Every expression that the operation evaluates."""
        return ()

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(reads(self.expressions))

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return Members(dict.fromkeys(read.tensor for read in self.reads))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlaceholderOp(Operation):
    """An input, or the state of a scan."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComputeOp(Operation):
    """``outputs[k][axis] = body[k]``. Either no body holds a ``Reduce``, or all are one ``Reduce``.

    ``gradient_rule`` belongs to the autodiff, and has no effect on the value. Nor has ``derivation``,
    which says of a gradient what it is the gradient of.
    """

    axis: tuple[Axis, ...]
    body: tuple[Expr, ...]
    gradient_rule: Any = None
    derivation: Any = None

    def revised(self, **changes: Any) -> Self:
        return super().revised(**{"derivation": None, **changes})

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body

    @property
    def reduction(self) -> Reduce | None:
        first = self.body[0]
        return first if isinstance(first, Reduce) else None

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        return Members(() if self.reduction is None else self.reduction.axes)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScatterOp(Operation):
    """Start from ``base``; at each point of the axes where ``where`` holds, add ``value`` at ``indices``.

    Points that differ in one of ``axis`` add to different elements; those of ``reduce_axis`` may
    collide. ``base`` is used by nothing else, and shares the result's memory. With an ``operator`` of
    "max" or "min", the element keeps the greater or the lesser value instead.
    """

    operator: str = "+"
    base: Tensor
    axis: tuple[Axis, ...]
    reduce_axis: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    value: Expr
    where: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.where, self.value, *self.indices)

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return Members((self.base, *dict.fromkeys(read.tensor for read in self.reads)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScanOp(Operation):
    """A recurrence along dimension ``dimension``: ``init``, then ``update`` one step at a time.

    ``cell`` lists the operations that depend on ``state``, producers first; they read it only at
    earlier steps. ``axis`` holds ``scan_axis`` and then one axis for each of ``batch``, the
    dimensions along which the recurrences are independent. Outputs may differ in shape. A scan or a
    scatter in the cell is there with its init or its base, and has the steps as a batch dimension.

    With ``saves_residuals``, its gradient stores more and computes less again. The value is the same.
    """

    init: tuple[Tensor, ...]
    update: tuple[Tensor, ...]
    state: tuple[Tensor, ...]
    cell: tuple[LoopOp, ...]
    dimension: int
    batch: tuple[int, ...]
    axis: tuple[Axis, ...]
    reduce_axis: tuple[Axis, ...] = ()
    saves_residuals: bool = True

    @property
    def scan_axis(self) -> Axis:
        return self.axis[0]

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return Members((*self.init, *self.update))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SortOp(Operation):
    """The positions along the last axis of ``keys`` in sorted order, as many as the result has room for.

    Equal keys keep their order, and NaN is the greatest. ``keys`` is used by nothing else. The loops are
    the code generator's own, so there are no axes to schedule.
    """

    keys: Tensor
    descending: bool
    axis: tuple[Axis, ...] = ()
    reduce_axis: tuple[Axis, ...] = ()

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return Members((self.keys,))

    @cached_property
    def result_axes(self) -> tuple[Axis, ...]:
        """They have no loops. In another stage's loop, a sort takes a range of each but the last."""
        return tuple(Axis("i", Range(ZERO, fold.index(extent))) for extent in self.shape)


@dataclass(frozen=True, eq=False)
class ExternBuffer:
    """What ``fcompute`` knows of an input or a result of an ``extern``. It lies in C order."""

    name: str
    shape: Shape
    dtype: str
    position: int
    """Among the inputs, and then the results."""
    is_result: bool = False

    @property
    def data(self) -> ExternBuffer:
        """Its address, as in TVM. The buffer itself stands for that too."""
        return self

    @property
    def size(self) -> Extent:
        return functools.reduce(operator.mul, self.shape, 1)


@dataclass(frozen=True, eq=False)
class ExternCall:
    """A call of outside code, which on a GPU is a launch. In an ``ExternOp``, a buffer is its position."""

    function: Foreign
    arguments: tuple[Any, ...]
    grid: tuple[Expr, ...] = ()
    block: tuple[int, ...] = ()
    conditions: tuple[SizeCondition, ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExternOp(Operation):
    """``calls`` read ``operands`` and write the results, whose ``shapes`` may differ.

    An operand is an input, a result of another extern, or a copy that nothing else uses. There are no axes
    to schedule.
    """

    shapes: tuple[Shape, ...]
    operands: tuple[Tensor, ...]
    calls: tuple[ExternCall, ...]
    axis: tuple[Axis, ...] = ()
    reduce_axis: tuple[Axis, ...] = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(x for call in self.calls for x in (*call.arguments, *call.grid) if isinstance(x, Expr))

    @property
    def outline(self) -> tuple[Any, ...]:
        """All of the calls but their ``expressions``, as plain values."""
        return tuple(
            (
                *(call.function.symbol, call.function.features, len(call.grid), call.block),
                *(None if isinstance(each, Expr) else each for each in call.arguments),
            )
            for call in self.calls
        )

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return Members(self.operands)


LoopOp: TypeAlias = ComputeOp | ScatterOp | ScanOp | SortOp | ExternOp

ARRAY_METHODS: dict[str, Callable[..., Any]] = {}
"""What the layers that build on tensors add to them: "_elementwise", "_getitem", methods such as "sum"."""


def _operator(name: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def apply(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return ARRAY_METHODS["_elementwise"](
            function, *((other, self) if reflected else (self, other)), name=name
        )

    return apply


def _both_ways(name: str, symbol: str) -> tuple[Any, Any]:
    function = functools.partial(fold.binary, symbol)
    return _operator(name, function), _operator(name, function, reflected=True)


def _augmented(symbol: str, method: str) -> Any:
    """Return the method for ``symbol=``, which makes a new tensor."""

    def apply(self: Tensor, other: Any) -> Any:
        result = getattr(self, f"__{method}__")(other)
        if isinstance(result, Tensor) and (updates := UPDATES.get()):
            updates.record(self, symbol, result)
        return result

    return apply


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(RefusesOtherLibraries):
    """A named array that has no values yet. ``tensor[i, j]`` is an element; operators broadcast."""

    op: Operation
    value_index: int = 0

    @property
    def name(self) -> str:
        return self.op.name if self.op.num_outputs == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def shape(self) -> Shape:
        if isinstance(self.op, ExternOp):
            return self.op.shapes[self.value_index]
        return self.op.state[self.value_index].shape if isinstance(self.op, ScanOp) else self.op.shape

    @property
    def dtype(self) -> str:
        return _DTYPE_NAMES[self.op.dtypes[self.value_index]]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return functools.reduce(operator.mul, self.shape, 1)

    def __getitem__(self, key: Any) -> Any:
        """Return an element, given an integer for each axis. Other keys slice as in NumPy."""
        keys = tuple(key) if isinstance(key, tuple) else (key,)
        inside = any(isinstance(each, Expr) and each.has & Has.AXIS for each in keys)
        if inside:
            keys = tuple(each[()] if isinstance(each, Tensor) and not each.ndim else each for each in keys)
        scalars = all(isinstance(each, fold.SCALAR_TYPES) for each in keys)
        as_in_numpy = not inside and not IN_FORMULA.get() and any(map(_is_outside, keys, self.shape))
        if scalars and len(keys) >= self.ndim and not as_in_numpy:
            return self(*keys)
        if scalars and inside:
            return _PartlyIndexed(self, keys)
        if inside:
            raise ShapeError(located(f"inside a compute, index {self.name!r} with one integer for each axis"))
        return ARRAY_METHODS["_getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise DTypeError(located(f"{self.name!r} cannot be changed; use `.at[...].set(...)` or ops.where"))

    def __call__(self, *indices: Any) -> Expr:
        if len(indices) != self.ndim:
            raise ShapeError(
                located(
                    f"{self.name!r} has shape {format_shape(self.shape)}, so it takes {self.ndim} "
                    f"indices, not {len(indices)}"
                )
            )
        refuse_outdated(self)
        converted = [fold.as_expr(index) for index in indices]
        for index in converted:
            if index.dtype not in INTEGERS:
                raise DTypeError(
                    located(
                        f"an index of {self.name!r} must be an integer, but `{index}` is {index.dtype}; "
                        'use // for division, or .astype("int64")'
                    )
                )
        return Read(self, tuple(map(fold.index, converted)))

    __add__, __radd__ = _both_ways("add", "+")
    __sub__, __rsub__ = _both_ways("subtract", "-")
    __mul__, __rmul__ = _both_ways("multiply", "*")
    __truediv__, __rtruediv__ = _both_ways("divide", "/")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide", "//")
    __mod__, __rmod__ = _both_ways("remainder", "%")
    __pow__, __rpow__ = _both_ways("power", "**")
    __and__, __rand__ = _both_ways("both", "&")
    __or__, __ror__ = _both_ways("either", "|")
    __xor__, __rxor__ = _both_ways("differ", "^")
    __lshift__, __rlshift__ = _both_ways("left_shift", "<<")
    __rshift__, __rrshift__ = _both_ways("right_shift", ">>")
    __lt__, __gt__ = _both_ways("less", "<")
    __le__, __ge__ = _both_ways("less_equal", "<=")
    __eq__ = _both_ways("equal", "==")[0]
    __ne__ = _both_ways("not_equal", "!=")[0]
    __hash__ = object.__hash__
    __iadd__, __isub__, __imul__, __imatmul__ = map(_augmented, "+-*@", ("add", "sub", "mul", "matmul"))
    __itruediv__, __ifloordiv__ = map(_augmented, ("/", "//"), ("truediv", "floordiv"))
    __imod__, __ipow__ = map(_augmented, ("%", "**"), ("mod", "pow"))
    __iand__, __ior__, __ixor__ = map(_augmented, "&|^", ("and", "or", "xor"))
    __ilshift__, __irshift__ = map(_augmented, ("<<", ">>"), ("lshift", "rshift"))

    def _map(self, function: Callable[[Expr], Expr], name: str) -> Tensor:
        return ARRAY_METHODS["_elementwise"](function, self, name=name)

    def __neg__(self) -> Tensor:
        return self._map(operator.neg, "negative")

    def __pos__(self) -> Tensor:
        return as_copy(self)

    def __abs__(self) -> Tensor:
        return self._map(operator.abs, "absolute")

    def __invert__(self) -> Tensor:
        return self._map(operator.invert, "invert")

    def astype(self, dtype: Any) -> Tensor:
        wanted = parse_dtype(dtype)
        if wanted != self.dtype:
            return self._map(lambda x: x.astype(wanted), f"{self.name}_{wanted}")
        # The library converts nearly every operand, and that gives the user no second name for it.
        return self if str(sys._getframe(1).f_globals.get("__name__")).startswith("tedsl.") else as_copy(self)

    def __matmul__(self, other: Any) -> Tensor:
        return ARRAY_METHODS["_matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return ARRAY_METHODS["_matmul"](other, self)

    @property
    def T(self) -> Tensor:
        return ARRAY_METHODS["transpose"](self)

    @property
    def at(self) -> Any:
        """``x.at[key].set(values)`` and ``x.at[key].add(values)`` return a changed copy."""
        return ARRAY_METHODS["_at"](self)

    def __getattr__(self, name: str) -> Any:
        if name not in ARRAY_METHODS or name.startswith("_"):
            raise AttributeError(
                f"a Tensor has no attribute {name!r}; see tedsl.ops for functions on tensors"
            )
        return functools.partial(ARRAY_METHODS[name], self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in ARRAY_METHODS if not name.startswith("_"))]

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError(located(f"{self.name!r} has no axes, and so no length"))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RunTimeValueError(
            located(
                f"Python cannot branch on or convert {self.name!r}: it has values only when the kernel runs. "
                "Use ops.where and the other functions of tedsl.ops"
            )
        )

    __bool__ = __float__ = __int__ = __array__ = _refuse

    def __repr__(self) -> str:
        head = f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
        if not isinstance(self.op, ComputeOp):
            return f"Tensor({head})"
        axes = "".join(f" {axis.name}," for axis in self.op.axis).rstrip(",")
        return f"Tensor({head} = lambda{axes}: {self.op.body[self.value_index]})"

    def _repr_html_(self) -> str:
        from tedsl.ir.notebook import view

        rows = [
            (op.name, f"{op.dtypes[0]}[{', '.join(map(str, op.shape))}]", op.tag, formula(op))
            for op in reversed(ARRAY_METHODS["_operations"](self))
        ]
        return view(f"Tensor {self.name}", [("stage", "type", "tag", "formula"), *rows])


def _is_outside(key: Any, extent: Extent) -> bool:
    """Whether a constant index is one that NumPy would count from the end, or refuse."""
    return isinstance(key, numbers.Integral) and (key < 0 or (isinstance(extent, int) and int(key) >= extent))


def formula(op: Operation) -> str:
    """Return an operation's definition on one line, in which no two axes have the same name."""
    from tedsl.ir.names import Names
    from tedsl.ir.printer import Printer

    axes = Names(())
    printer = Printer(lambda each: axes.of(each, each.name) if isinstance(each, Axis) else each.name)

    def listed(values: Sequence[Expr]) -> str:
        return ", ".join(printer.text(value, _LONGEST_FORMULA) for value in values) or "()"

    match op:
        case ComputeOp():
            return (
                f"{op.name}[{listed(op.axis)}] = {listed(op.body if op.reduction is None else op.body[:1])}"
            )
        case ScatterOp():
            return f"{op.name}[{listed(op.indices)}] {op.operator}= {listed((op.value,))}"
        case SortOp():
            return f"{op.name} = argsort({op.keys.name}{', descending=True' * op.descending})"
        case ExternOp():
            return f"{op.name} = {op.calls[0].function.name}({', '.join(x.name for x in op.operands)})"
        case ScanOp():
            parts = (", ".join(each.name for each in group) for group in (op.init, op.update))
            return "{} = scan(init=[{}], update=[{}])".format(op.name, *parts)
    return f"{op.name} = placeholder()"


class _PartlyIndexed:
    """The ``A[i]`` of ``A[i][j]``."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[(*self.indices, *(key if isinstance(key, tuple) else (key,)))]

    def _refuse(self, *_: Any) -> Expr:
        return self.tensor(*self.indices)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = astype = _refuse


def as_scalar(value: Any) -> Any:
    """Return the element of a tensor with no axes, and refuse other tensors. The rest passes through."""
    if isinstance(value, _PartlyIndexed):
        return value.tensor(*value.indices)
    return value() if isinstance(value, Tensor) else value


def captured(value: Any) -> Tensor | None:
    """Return the tensor that stands for ``value``, if that is an array and a function is being traced."""
    capture = CAPTURE.get()
    return None if capture is None else capture(value)


def refuse_outdated(tensor: Tensor) -> None:
    """Raise if the function that is being traced has used ``+=`` or the like on ``tensor``."""
    if updates := UPDATES.get():
        updates.check(tensor)


def as_view(tensor: Tensor) -> Tensor:
    """Note that in NumPy a new tensor would share the memory of the one that it reads."""
    if updates := UPDATES.get():
        updates.views.add(tensor)
    return tensor


def as_copy(tensor: Tensor) -> Tensor:
    """Note that NumPy would return a copy of ``tensor``, though tedsl needs none."""
    if updates := UPDATES.get():
        updates.copied.add(tensor)
    return tensor


def same_extent(a: Extent, b: Extent) -> bool:
    """Whether two extents of shapes are equal for all sizes."""
    return a is b if isinstance(a, Expr) or isinstance(b, Expr) else a == b


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same_extent, a, b))


def format_shape(shape: Sequence[Extent]) -> str:
    return str(tuple(shape))
