"""Run a Python function on placeholders, to get the graph that it describes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tedsl.autodiff.trees import unchanged_containers
from tedsl.driver.calls import Array, Call, Constant, Integer, Kind, Scalar, Symbol
from tedsl.driver.captures import Captures
from tedsl.driver.effects import depends_on, refuse_leftovers, refuse_stored
from tedsl.driver.pytree import Branch, flatten, leaf_names, unflatten
from tedsl.driver.state import State
from tedsl.errors import DTypeError, user_location
from tedsl.ir.dtypes import BITS
from tedsl.ir.expr import Expr, Role, Var
from tedsl.lang.compute import define
from tedsl.lang.declare import placeholder, var
from tedsl.lang.limits import LATE_LIMITS, Limit
from tedsl.lang.tensor import PlaceholderOp, Tensor, captured
from tedsl.lang.updates import watched_updates
from tedsl.ops import copy, transpose


class Answer(NamedTuple):
    """How the outputs of a kernel make up what the function returned."""

    structure: Branch | None
    constants: dict[int, Any]
    """By position, the leaves that are not computed, such as ``None``."""
    output_count: int

    def assemble(self, outputs: Sequence[Any]) -> Any:
        leaves = list(outputs)
        for position, value in self.constants.items():
            leaves.insert(position, value)
        return unflatten(self.structure, leaves)


class Graph(NamedTuple):
    inputs: tuple[Tensor | Var, ...]
    """The arrays and floats among the arguments, the captured arrays, and then any further numbers."""
    outputs: tuple[Tensor, ...]
    donated: tuple[Tensor, ...] = ()

    @property
    def sizes(self) -> list[Var]:
        extents = (n for each in self.inputs for n in (each.shape if isinstance(each, Tensor) else (each,)))
        return list(dict.fromkeys(n for n in extents if isinstance(n, Var) and n.role is Role.SIZE))


class Options(NamedTuple):
    """The options that are made of run-time scalars, which only a call can check."""

    scalars: dict[Var, int]
    """The position of each among the inputs."""
    limits: tuple[tuple[Expr, Limit], ...]


class Trace(NamedTuple):
    graph: Graph
    answer: Answer
    options: Options


def trace(
    function: Callable[..., Any],
    call: Call,
    state: State,
    kinds: Sequence[Kind] = (),
    *,
    true_floats: bool = False,
    differentiable: bool = False,
) -> tuple[Trace, Captures]:
    """Trace ``function`` for ``call``. ``kinds`` may describe its leaves, and then its captures, otherwise.

    With ``true_floats`` the function gets the floats themselves, and the graph's scalars go unused. A graph
    that is ``differentiable`` holds its custom gradients.
    """
    inputs: list[Any] = []
    donated: list[Tensor] = []
    integers: dict[Var, None] = {}
    values = []
    leaves = iter(zip(call.leaves, kinds or call.kinds, strict=False))
    for argument in call.arguments:
        given = []
        for name in leaf_names(argument.structure, argument.name):
            leaf, kind = next(leaves)
            match kind:
                case Array():
                    own, leaf = _stand_in(kind, name)
                    inputs.append(own)
                case Scalar():
                    inputs.append(var(name, "float64"))
                    leaf = leaf if true_floats else inputs[-1]
                case Symbol():
                    inputs.append(leaf)
                case Integer(variable):
                    leaf, integers[variable] = variable, None
            if (
                argument.donated
                and not isinstance(kind, Constant | Integer)
                and isinstance(inputs[-1], Tensor)
            ):
                donated.append(inputs[-1])
            given.append(leaf)
        values.append(unflatten(argument.structure, given))
    positional = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[positional:], strict=True))
    captures = Captures(state, _stand_in, [each.shape for each in kinds[len(call.kinds) :]])  # type: ignore[union-attr]
    watching = watched_updates(lambda tensor: tensor in {*inputs, *captures.placeholders})
    with _late_limits() as limits, captures.active(), watching as updates:
        with unchanged_containers(dict(zip((each.name for each in call.arguments), values, strict=True))):
            returned = function(*values[:positional], **keywords)
        if state.has_effects:
            traced = [*inputs, *captures.placeholders]
            for name in state.restore(lambda value: depends_on(value, traced)):
                raise refuse_stored(name)
        outputs, answer = _results(returned)
        for each in outputs:
            updates.check(each)
        captures.refuse_ignored_no_grad(outputs, differentiable)
        if differentiable:
            from tedsl.driver.backward import trace_backward_functions

            trace_backward_functions(outputs)
    scalars = {each: k for k, each in enumerate(inputs) if isinstance(each, Var) and each.role is Role.SCALAR}
    graph = Graph((*inputs, *captures.placeholders, *integers), outputs, tuple(donated))
    refuse_leftovers(outputs, graph.inputs)
    return Trace(graph, answer, Options(scalars, tuple(limits))), captures


def _results(returned: Any) -> tuple[tuple[Tensor, ...], Answer]:
    results: list[Any] = []
    structure = flatten(returned, results)
    outputs = []
    constants = {}
    for position, result in enumerate(results):
        if result is None or isinstance(result, (bool, int, float, str)):
            constants[position] = result
        elif (own := result if isinstance(result, (Tensor, Expr)) else captured(result)) is not None:
            outputs.append(own)
        else:
            raise DTypeError(
                "a jitted function must return tensors, numbers, or tuples, lists and dicts of them, "
                f"not {type(result).__name__}"
            )
    return own_stages(outputs), Answer(structure, constants, len(outputs))


@contextlib.contextmanager
def _late_limits() -> Iterator[list[tuple[Expr, Limit]]]:
    limits: list[tuple[Expr, Limit]] = []
    token = LATE_LIMITS.set(limits)
    try:
        yield limits
    finally:
        LATE_LIMITS.reset(token)
    for position, (option, limit) in enumerate(limits):
        if limit.location == user_location():  # That is only the line of the first call.
            limits[position] = option, limit._replace(location=None)


def _stand_in(kind: Array, name: str) -> tuple[Tensor, Tensor]:
    """Return the placeholder for an array, and the tensor that the function gets."""
    if kind.dtype not in BITS:
        raise DTypeError(f"{name!r} is {kind.dtype}; convert it to one of {', '.join(BITS)}")
    own = placeholder(kind.shape, kind.dtype, name)
    widened = own.astype("float32") if kind.widened else own
    return own, transpose(widened, kind.axes) if kind.axes else widened


def own_stages(results: Sequence[Tensor | Expr]) -> tuple[Tensor, ...]:
    """Return a computed tensor for each result: no two of them, and no result and input, share memory."""
    stages: dict[Tensor, None] = {}
    for result in results:
        if isinstance(result, Expr):
            result = define((), (result,), "result").output(0)
        elif isinstance(result.op, PlaceholderOp) or result in stages:
            result = copy(result)
        stages[result] = None
    return tuple(stages)
