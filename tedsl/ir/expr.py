"""Expression nodes, shared by tensor expressions and the loop IR.

Nodes are frozen and interned: two with equal fields are the same object, so a value used twice is
one node. ``==`` builds a comparison, as users expect, so compiler code compares nodes with ``is``
and collects them in dicts and sets, never with ``in`` on a list.

The constructors check nothing. The operators, and the functions of ``tedsl.ir.fold``, promote
types and fold constants.
"""

from __future__ import annotations

import enum
import itertools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar, dataclass_transform

from tedsl.errors import Location
from tedsl.ir.array_protocols import RefusesOtherLibraries
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.interning import Distinct, Interning

if TYPE_CHECKING:
    from tedsl.ir.stmt import Buffer

    _Operator: Any = ...

COMPARISONS = frozenset({"<", "<=", "==", "!="})


class Has:
    """Bits of ``Expr.has``: the kinds of node beneath it, so that a walk can skip subtrees."""

    READ, CHECKED, REDUCE, AXIS, CALL, SELECT, HALF, DIVISION = (1 << bit for bit in range(8))


class Role(enum.Enum):
    SIZE = "an extent, known at the call and never negative"
    SCALAR = "a number that the caller passes"
    LOCAL = "an axis, a loop variable or a named value"


class Source(Protocol):
    """What a ``Read`` needs of a tensor."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...


_Node = TypeVar("_Node")
_serials = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()


@dataclass_transform(eq_default=False, frozen_default=True)
def _node(kind: type[_Node]) -> type[_Node]:
    """Declare a node's fields. No method is generated, since compiling those would slow every import."""
    return dataclass(init=False, eq=False, repr=False)(kind)


class Expr(RefusesOtherLibraries, metaclass=Interning):
    """A symbolic scalar, such as ``x[i] + 1``. In the loop IR it may be a vector; scalars broadcast."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...

    lanes: int
    operands: tuple[Expr, ...]
    free: frozenset[Var]
    has: int
    serial: int
    """Creation order: every node comes after its operands."""

    def _derive(self, dtype: str, operands: tuple[Expr, ...], has: int = 0, lanes: int = 1) -> None:
        free = _NO_VARS
        for operand in operands:
            has |= operand.has
            if operand.lanes > lanes:
                lanes = operand.lanes
            if not operand.free <= free:
                free = free | operand.free if free else operand.free
        if dtype == "float16" or dtype == "bfloat16":
            has |= Has.HALF
        own = self.__dict__
        own["dtype"], own["operands"], own["has"] = dtype, operands, has
        own["lanes"], own["free"], own["serial"] = lanes, free, next(_serials)

    # `tedsl.ir.methods` defines these, since they fold and print, and those modules build on this one.
    __hash__ = object.__hash__
    if TYPE_CHECKING:
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _Operator
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _Operator
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _Operator
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _Operator
        __lt__ = __gt__ = __le__ = __ge__ = __eq__ = __ne__ = equal = _Operator

        def __neg__(self) -> Expr: ...
        def __abs__(self) -> Expr: ...
        def __invert__(self) -> Expr: ...
        def astype(self, dtype: Any) -> Expr: ...
        def _known(self) -> Any: ...

    def __pos__(self) -> Expr:
        return self

    def __bool__(self) -> bool:
        return bool(self._known())

    def __int__(self) -> int:
        return int(self._known())

    def __index__(self) -> int:
        return self._known().__index__()

    def __float__(self) -> float:
        return float(self._known())

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an expression cannot be changed, so it takes no {name!r}")

    def __copy__(self) -> Expr:
        return self

    def __deepcopy__(self, memo: Any) -> Expr:
        return self


@_node
class Const(Expr):
    """A number. A constant of a half type keeps float32's precision."""

    value: Any
    dtype: str

    def __post_init__(self) -> None:
        self._derive(self.dtype, ())


@_node
class Var(Expr, metaclass=Distinct):
    """A named value. Variables are never interned: two with one name are distinct."""

    name: str
    dtype: str = INDEX
    role: Role = Role.LOCAL
    width: int = 1
    hint: ClassVar[int | None] = None
    """A typical value of a size, from ``jit`` or from the user. It may guide a schedule, never a proof."""
    example: ClassVar[int | None] = None
    """What Python gets if it asks for the value. ``jit`` sets this while it traces, and checks the result."""

    def __init__(self, name: str, dtype: str = INDEX, role: Role = Role.LOCAL, width: int = 1) -> None:
        self.__dict__.update(name=name, dtype=dtype, role=role, width=width)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._derive(self.dtype, (), Has.AXIS if self.role is Role.LOCAL else 0, self.width)
        self.__dict__["free"] = frozenset((self,))


class Count(Var):
    """A size that the data decides: the number of points of ``axis`` at which a test of the inputs holds."""

    axis: Axis
    test: Expr

    def __init__(self, name: str, axis: Axis, test: Expr, hint: int) -> None:
        super().__init__(name, INDEX, Role.SIZE)
        self.__dict__.update(axis=axis, test=test, hint=hint)


class Range(NamedTuple):
    min: Expr
    extent: Expr


@_node
class Axis(Var):
    """A variable with a range: an axis of a computation or of a schedule, or a GPU thread index."""

    dom: Range = None  # type: ignore[assignment]
    kind: Literal["spatial", "reduce", "scan", "thread"] = "spatial"

    def __init__(self, name: str, dom: Range, kind: str = "spatial") -> None:
        self.__dict__.update(name=name, dom=dom, kind=kind)
        self.__post_init__()

    @property
    def extent(self) -> Expr:
        return self.dom.extent

    @property
    def var(self) -> Axis:
        return self


@_node
class Cast(Expr):
    """A conversion.

    Float to integer truncates and saturates, and NaN gives 0. Integer to integer wraps. Anything
    to bool tests for non-zero. A cast to a half type only renames a float32 value; the function
    ``round_to_storage`` is what drops bits.
    """

    dtype: str
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.dtype, (self.value,))


@_node
class Bitcast(Expr):
    """The same bits, read as another type of the same size."""

    dtype: str
    value: Expr

    def __post_init__(self) -> None:
        self._derive(self.dtype, (self.value,))


@_node
class Binary(Expr):
    """An operator on two values of one type.

    ``+ - *`` wrap on integers. ``/`` is for floats. ``//`` and ``%`` are for integers: they floor,
    and give 0 for a zero divisor. ``min`` and ``max`` propagate NaN. ``& | ^`` are bitwise, and on
    bool logical, with both sides evaluated. ``<<`` and ``>>`` (arithmetic if signed) take counts
    below the width. Of ``< <= == !=``, only ``!=`` holds for NaN.
    """

    operator: str
    left: Expr
    right: Expr

    def __post_init__(self) -> None:
        dtype = BOOL if self.operator in COMPARISONS else self.left.dtype
        self._derive(dtype, (self.left, self.right), Has.DIVISION if self.operator == "/" else 0)


@_node
class Call(Expr):
    """A function of ``fold.FUNCTIONS``. Its arguments and its result have one type."""

    function: str
    arguments: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.arguments[0].dtype, self.arguments, Has.CALL)


@_node
class Select(Expr):
    """A choice. The side not taken cannot fault, report a bad index, or reach a gradient.

    In the loop IR both sides may be evaluated: lowering masks every load that needs it.
    """

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._derive(self.then.dtype, (self.condition, self.then, self.otherwise), Has.SELECT)


@_node
class Read(Expr):
    """An element of a tensor. Tensor expressions only."""

    tensor: Any
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        source: Source = self.tensor
        self._derive(sys.intern(str(source.dtype)), self.indices, Has.READ)  # Plain strings compare faster.


class Site(NamedTuple):
    """Names for the error that a ``Checked`` index raises."""

    tensor: str
    axis: int
    holder: str
    location: Location | None
    requirement: str = ""
    """If the index only stands for a check of the holder's value: what that must be."""


@_node
class Checked(Expr):
    """``index``, which must lie in ``range(extent)``: else the kernel reports it and goes on with 0.

    ``position`` is where the index stands in the tensor that holds it. Tensor expressions only.
    """

    index: Expr
    extent: Expr
    site: Site
    position: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(INDEX, (self.index, self.extent, *self.position), Has.CHECKED)


@dataclass(frozen=True, eq=False)
class Reducer:
    """An associative, commutative function on tuples: ``results`` in terms of ``left`` and ``right``.

    ``name`` is for printing. Ask ``operator`` what a reducer does.
    """

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]

    @property
    def operator(self) -> str | None:
        """The one binary operator that this reducer applies, such as "+" or "max", if that is all."""
        match self.results:
            case (Binary(operator, a, b),) if {a, b} == {self.left[0], self.right[0]}:
                return operator
        return None


@_node
class Reduce(Expr):
    """Element ``index`` of the reduction of ``values`` over the points of ``axes`` where ``where`` holds.

    ``values`` is evaluated only at those points. Tensor expressions only.
    """

    reducer: Reducer
    values: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    where: Expr
    index: int

    def __post_init__(self) -> None:
        self._derive(self.values[self.index].dtype, (self.where, *self.values), Has.REDUCE)
        ranges = (bound.free for axis in self.axes for bound in axis.dom)
        self.__dict__["free"] = self.free.union(*ranges).difference(self.axes)


@_node
class Load(Expr):
    """An element of a buffer. Where ``mask`` is false, memory is untouched and the value is 0."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr

    def __post_init__(self) -> None:
        self._derive(self.buffer.dtype, (*self.indices, self.mask), Has.READ)


@_node
class Lanes(Expr):
    """The vector ``0, 1, ..., count - 1``, from which every other vector comes. Loop IR only."""

    count: int

    def __post_init__(self) -> None:
        self._derive(INDEX, (), Has.AXIS, self.count)


@_node
class Address(Expr):
    """Where a buffer starts in memory, counted in elements, for aligning a loop. Loop IR only."""

    buffer: Buffer

    def __post_init__(self) -> None:
        self._derive(INDEX, ())


TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)
ZERO = Const(0, INDEX)
ONE = Const(1, INDEX)
