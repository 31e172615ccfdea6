"""``recurrence``: a table whose elements depend on others, along any number of axes.

It becomes a scan over wavefronts. A wavefront is a set of elements at which one weighted sum of the
indices is constant, with weights such that each element reads only earlier wavefronts.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import parse_dtype
from tedsl.ir.expr import FALSE, ZERO, Axis, Const, Expr, Has, Read, Reduce
from tedsl.ir.facts import Facts
from tedsl.ir.paths import Path, paths_to
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import post_order, reads, rewrite_all
from tedsl.lang.accesses import holds_on
from tedsl.lang.compute import axis_names, check_scope, define, rename, spatial_axes
from tedsl.lang.declare import as_shape, check_name, placeholder
from tedsl.lang.graph import topological_order
from tedsl.lang.scan import scan_states
from tedsl.lang.tensor import IN_FORMULA, Tensor, as_scalar

_MOST_CANDIDATES = 4096
_LARGEST_WEIGHT = 64
_LONG = 2**20
"""What a symbolic extent counts as, in the choice among wavefronts."""


def recurrence(
    shape: Any, fcompute: Callable[..., Any], dtype: Any = None, name: str = "recurrence", outside: Any = None
) -> Any:
    """Return the table ``a`` whose element at ``i, j, ...`` is ``fcompute(a, i, j, ...)``.

    Reads past the table's edges give ``outside``. ``dtype`` is by default the float type that the formula
    gives. With a tuple of dtypes, ``a``, the formula's value and the result are tuples.
    """
    shape = as_shape(shape, check_name(name))
    axes = spatial_axes(shape, axis_names(fcompute, shape, name, skipped=1))
    several = isinstance(dtype, tuple | list)
    dtypes = [parse_dtype(each or "float32") for each in (dtype if several else [dtype])]
    tables, body = _traced(fcompute, axes, dtypes, name, several)
    if dtype is None and body[0].dtype == "float64":
        tables, body = _traced(fcompute, axes, ["float64"], name, several)
    body = _converted(body, tables)
    if outside is not None:
        body = _padded(body, tables, outside)
    facts = Facts().over((*axes, *_reduced_axes(body)))
    paths = paths_to(body, lambda node: node.has & Has.READ)
    own = {read: paths[read] for read in reads(body) if read.tensor in set(tables)}
    front = _Wavefront(axes, _weights(axes, own, facts, name))
    _check_inside(own, front.weights, facts, name)

    skewed = as_shape(front.shape(), name)
    states = {table: placeholder(skewed, table.dtype, table.name) for table in tables}
    loop = spatial_axes(skewed, ["front", *(axis.name for axis in front.kept(axes))])
    point = front.point(loop)
    inside = fold.conjunction((index >= 0) & (index < axis.extent) for axis, index in point.items())
    inside = simplify(inside, Facts().over(loop))

    def from_state(node: Expr) -> Expr | None:
        is_own = isinstance(node, Read) and node.tensor in states
        return Read(states[node.tensor], front.place(node.indices)) if is_own else None  # type: ignore[attr-defined]

    values = rewrite_all(rename(body, point), from_state, lambda node: node.has & Has.READ)
    blanks = [fold.const(0, table.dtype) for table in tables]
    chosen = [fold.select(inside, value, blank) for value, blank in zip(values, blanks, strict=True)]
    update = define(loop, chosen, f"{name}_step")
    init = define(spatial_axes((1, *skewed[1:])), blanks, f"{name}_init")
    scanned = scan_states(init.outputs, update.outputs, list(states.values()), f"{name}_fronts", 0)
    results = [_unskewed(each, front, table.name) for each, table in zip(scanned, tables, strict=True)]
    return tuple(results) if several else results[0]


class _Wavefront(NamedTuple):
    """The skewed layout: the number of the wavefront, from 1, takes the place of one axis and comes first."""

    axes: Sequence[Axis]
    weights: Sequence[int]

    @property
    def dropped(self) -> int:
        """The longest axis that can be worked out from the others, so that a wavefront is short."""
        units = [k for k, weight in enumerate(self.weights) if abs(weight) == 1]
        return max(units, key=lambda k: _length(self.axes[k]))

    def kept(self, items: Sequence[Any]) -> list[Any]:
        return [item for k, item in enumerate(items) if k != self.dropped]

    def number(self, indices: Sequence[Expr]) -> Expr:
        terms = (
            weight * index if weight >= 0 else -weight * (axis.extent - 1 - index)
            for weight, index, axis in zip(self.weights, indices, self.axes, strict=True)
            if weight
        )
        return simplify(sum(terms, fold.index(1)))

    def shape(self) -> list[Expr]:
        pairs = zip(self.weights, self.axes, strict=True)
        last = self.number([axis.extent - 1 if weight >= 0 else ZERO for weight, axis in pairs])
        return [fold.maximum(last, 0) + 1, *(axis.extent for axis in self.kept(self.axes))]

    def place(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        return (self.number(indices), *self.kept(indices))

    def point(self, loop: Sequence[Axis]) -> dict[Axis, Expr]:
        """Return the element of the table at a place. It may lie outside."""
        indices: list[Expr] = list(loop[1:])
        indices.insert(self.dropped, ZERO)
        indices[self.dropped] = simplify((loop[0] - self.number(indices)) * self.weights[self.dropped])
        return dict(zip(self.axes, indices, strict=True))


def _unskewed(scanned: Tensor, front: _Wavefront, name: str) -> Tensor:
    axes = spatial_axes([axis.extent for axis in front.axes], [axis.name for axis in front.axes])
    return define(axes, (Read(scanned, front.place(axes)),), name).output(0)


def _length(axis: Axis) -> int:
    return axis.extent.value if isinstance(axis.extent, Const) else _LONG


def _traced(
    fcompute: Callable[..., Any], axes: Sequence[Axis], dtypes: Sequence[str], name: str, several: bool
) -> tuple[list[Tensor], Sequence[Expr]]:
    shape = [axis.extent for axis in axes]
    tables = [placeholder(shape, each, f"{name}{k}" if several else name) for k, each in enumerate(dtypes)]
    before = IN_FORMULA.set(True)
    try:
        returned = fcompute(tuple(tables) if several else tables[0], *axes)
    finally:
        IN_FORMULA.reset(before)
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(tables):
        message = f"the function of {name!r} returns {len(values)} values, so dtype= must list as many types"
        raise ShapeError(located(message))
    body = [fold.as_expr(as_scalar(value)) for value in values]
    check_scope(body, axes, name, user_location())
    oldest = tables[0].op.serial
    stages = topological_order(
        (read.tensor.op for read in reads(body)), lambda op: op.input_tensors if op.serial > oldest else ()
    )
    for op in stages:
        if not set(tables).isdisjoint(op.input_tensors):
            raise ShapeError(
                located(
                    f"{op.name!r} takes the whole of {name!r}, which is not finished; "
                    "read single elements of it, as in a[i - 1, j]",
                    op.location,
                )
            )
    return tables, body


def _converted(body: Sequence[Expr], tables: Sequence[Tensor]) -> Sequence[Expr]:
    values = [
        fold.unify(value, fold.const(0, each.dtype))[0] for value, each in zip(body, tables, strict=True)
    ]
    for value, table in zip(values, tables, strict=True):
        if value.dtype != table.dtype:
            message = f"the formula of {table.name!r} gives {value.dtype}, but the table is {table.dtype}"
            raise DTypeError(located(f"{message}; pass dtype=, or convert with astype"))
    return values


def _padded(body: Sequence[Expr], tables: Sequence[Tensor], outside: Any) -> Sequence[Expr]:
    given = outside if isinstance(outside, tuple | list) else [outside] * len(tables)
    if len(given) != len(tables):
        raise ShapeError(located(f"outside= needs one value, or one for each of {len(tables)} tables"))
    fillers = dict(zip(tables, given, strict=True))

    def pad(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or node.tensor not in fillers:
            return None
        filler = _converted([fold.unify(as_scalar(fillers[node.tensor]), node)[0]], [node.tensor])[0]
        facts = Facts().over(sorted((a for a in node.free if isinstance(a, Axis)), key=lambda a: a.serial))
        tests = (_inside(node, k) for k in range(len(node.indices)))
        return fold.select(simplify(fold.conjunction(tests), facts), node, filler)

    return rewrite_all(body, pad, lambda node: node.has & Has.READ)


def _inside(read: Read, dimension: int) -> Expr:
    return (read.indices[dimension] >= 0) & (read.indices[dimension] < read.tensor.shape[dimension])


def _reduced_axes(body: Sequence[Expr]) -> list[Axis]:
    """Outer reductions come first, since their axes may bound those of inner ones."""
    nodes = reversed(post_order(body, lambda node: node.has & Has.REDUCE))
    return list(dict.fromkeys(axis for node in nodes if isinstance(node, Reduce) for axis in node.axes))


def _weights(axes: Sequence[Axis], own: Mapping[Read, list[Path]], facts: Facts, name: str) -> Sequence[int]:
    """Return the weights with the fewest wavefronts, among the smallest under which all reads look back."""
    distances = {
        read: [simplify(axis - index) for axis, index in zip(axes, read.indices, strict=True)] for read in own
    }
    moving = [k for k in range(len(axes)) if any(each[k] is not ZERO for each in distances.values())]

    def looks_back(read: Read, weights: Sequence[int]) -> bool:
        lag = simplify(sum((w * each for w, each in zip(weights, distances[read], strict=True) if w), ZERO))
        earlier = lag >= 1
        return earlier is not FALSE and not lag.has & Has.READ and holds_on(earlier, facts, own[read])

    if not axes:
        raise ShapeError(located(f"{name!r} needs at least one axis to run along"))
    for weights in itertools.islice(_candidates(axes, moving or [0]), _MOST_CANDIDATES):
        if all(looks_back(read, weights) for read in own):
            return weights
    element = f"{name}[{', '.join(axis.name for axis in axes)}]"
    raise ShapeError(
        located(
            f"{name!r} has no order in which {', '.join(map(str, own))} can be shown to come before "
            f"{element}. Each read must lie behind it in one common direction, whatever the data"
        )
    )


def _candidates(axes: Sequence[Axis], moving: Sequence[int]) -> Iterator[list[int]]:
    for largest in range(1, _LARGEST_WEIGHT + 1):
        found = []
        for chosen in itertools.product(range(largest, -largest - 1, -1), repeat=len(moving)):
            sizes = set(map(abs, chosen))
            if largest in sizes and 1 in sizes:
                by_axis = dict(zip(moving, chosen, strict=True))
                found.append([by_axis.get(k, 0) for k in range(len(axes))])
        yield from sorted(
            found, key=lambda each: sum(abs(w) * _length(a) for w, a in zip(each, axes, strict=True))
        )


def _check_inside(own: Mapping[Read, list[Path]], weights: Sequence[int], facts: Facts, name: str) -> None:
    """Once skewed, a read past an edge could land on another element, where no check would find it."""
    for read, alternatives in own.items():
        for dimension, weight in enumerate(weights):
            if weight and not holds_on(_inside(read, dimension), facts, alternatives):
                raise ShapeError(
                    located(
                        f"{name!r} reads {read}, which may lie past the edge of its axis {dimension}; give "
                        "the value there with outside=, or choose the edge's own with te.if_then_else"
                    )
                )
