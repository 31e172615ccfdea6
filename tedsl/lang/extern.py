"""``extern``: a stage whose results are written by code from outside."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl.errors import DTypeError, ShapeError, located, user_location
from tedsl.ir import fold
from tedsl.ir.dtypes import BITS, BOOL, FLOATS, HALVES, INDEX, integer_range, parse_dtype
from tedsl.ir.expr import TRUE, Const, Expr, Has, Read, Role
from tedsl.ir.foreign import named_function, pointed_function
from tedsl.ir.simplify import simplify
from tedsl.lang import tag as tags
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_shape, check_name, const
from tedsl.lang.tensor import (
    ExternBuffer,
    ExternCall,
    ExternOp,
    PlaceholderOp,
    SizeCondition,
    Tensor,
    captured,
)

_MOST_THREADS, _MOST_ALONG_Z = 1024, 64
_NUMBER_CODES = "?bBhHiIlLqQfd"
"""The ``_type_`` of ctypes' numbers, which NumPy reads too."""


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[ExternBuffer], list[ExternBuffer]], Any],
    name: str = "extern",
    dtype: Any = None,
) -> Any:
    """Return the tensor that outside code computes from ``inputs``, or a list for a list of shapes.

    ``fcompute(ins, outs)`` gets a buffer for each input and each result, and returns a ``call_extern``, or a
    list of them. Those for the kernel's kind of target run in order. ``dtype`` defaults to the inputs'.
    """
    name = check_name(name)
    several = isinstance(shape, list | tuple) and bool(shape) and isinstance(shape[0], list | tuple)
    shapes = tuple(as_shape(each, name) for each in (shape if several else [shape]))
    operands = _tensors(inputs, name)
    dtypes = _dtypes(dtype, operands, len(shapes), name)
    ins = [ExternBuffer(each.name, each.shape, str(each.dtype), k) for k, each in enumerate(operands)]
    outs = [
        ExternBuffer(name, each, dtypes[k], len(ins) + k, is_result=True) for k, each in enumerate(shapes)
    ]
    buffers = (*ins, *outs)
    if not callable(fcompute):
        raise DTypeError(located(f"fcompute of {name!r} must be a function of (ins, outs), not {fcompute!r}"))
    returned = fcompute(ins, outs)
    calls = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
    if not calls or not all(isinstance(each, ExternCall) for each in calls):
        raise DTypeError(located(f"fcompute of {name!r} must return te.call_extern(...), not {returned!r}"))
    _check_buffers(calls, buffers, name)
    signs = [
        SizeCondition(simplify(extent >= 0), f"the extent {extent} of {name!r} must not be negative")
        for each in shapes[1:]
        for extent in each
        if isinstance(extent, Expr)
    ]
    conditions = (*signs, *(condition for call in calls for condition in call.conditions))
    op = ExternOp(
        name=name,
        shape=shapes[0],
        shapes=shapes,
        dtypes=dtypes,
        tag=tags.OPAQUE,
        location=user_location(),
        conditions=tuple(each for each in conditions if each.condition is not TRUE),
        operands=tuple(stored_whole(each, name) for each in operands),
        calls=tuple(replace(call, arguments=_by_position(call), conditions=()) for call in calls),
    )
    return list(op.outputs) if len(shapes) > 1 else op.output(0)


def call_extern(
    function: Any,
    *arguments: Any,
    source: str | None = None,
    grid: Any = None,
    block: Any = None,
    features: Sequence[str] = (),
) -> ExternCall:
    """Return a call for ``extern`` to make. A buffer is passed as a pointer, and a number by its dtype.

    On a CPU, ``function`` is a ctypes function, or the name of one that is linked in or that ``source``
    defines in LLVM IR. With ``grid`` and ``block``, it is a kernel that ``source`` defines in CUDA C.
    """
    if isinstance(function, str) and function in (*BITS, "void", "handle") and arguments:
        function, *rest = arguments  # TVM puts the type of the result first. Here the result is ignored.
        arguments = tuple(rest)
    on_gpu = grid is not None or block is not None
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        if on_gpu or source is not None or features:
            raise DTypeError(located("a ctypes function runs on the CPU as it is; pass only its arguments"))
        callee, types = pointed_function(function), function.argtypes
        if isinstance(function.restype, type) and issubclass(
            function.restype, ctypes.Structure | ctypes.Union
        ):
            raise DTypeError(
                located(f"{callee.name} returns a structure; call it from a function that does not")
            )
    elif callable(function):
        raise DTypeError(located(f"give {function!r} a C signature: ctypes.CFUNCTYPE(None, ...)(function)"))
    else:
        callee, types = named_function(function, "cuda" if on_gpu else "llvm", source, features), None
    if types is not None and len(types) != len(arguments):
        raise DTypeError(located(f"{callee.name} takes {len(types)} arguments, not {len(arguments)}"))
    conditions: list[SizeCondition] = []
    values = tuple(
        _argument(each, types[k] if types else None, f"argument {k} of {callee.name}", conditions)
        for k, each in enumerate(arguments)
    )
    blocks, threads = _launch(grid, block, callee.name) if on_gpu else ((), ())
    return ExternCall(callee, values, blocks, threads, tuple(conditions))


def stored_whole(tensor: Tensor, name: str) -> Tensor:
    """Return a tensor with these values that lies whole in memory, whatever rewrites and schedules do."""
    if isinstance(tensor.op, PlaceholderOp | ExternOp):
        return tensor
    axes = spatial_axes(tensor.shape)
    return define(axes, (Read(tensor, axes),), f"{name}_{tensor.name}", tags.ELEMWISE).output(0)


def _tensors(inputs: Any, name: str) -> list[Tensor]:
    if not isinstance(inputs, list | tuple):
        raise DTypeError(located(f"the inputs of {name!r} must be a list of tensors, not {inputs!r}"))
    found = []
    for position, each in enumerate(inputs):
        if (tensor := each if isinstance(each, Tensor) else captured(each)) is None:
            raise DTypeError(
                located(f"input {position} of {name!r} must be a tensor, not {type(each).__name__}")
            )
        found.append(tensor)
    return found


def _dtypes(dtype: Any, operands: Sequence[Tensor], count: int, name: str) -> tuple[str, ...]:
    if dtype is None:
        if len({each.dtype for each in operands}) != 1:
            raise DTypeError(located(f"the inputs of {name!r} have no one dtype for its result; pass dtype="))
        dtype = operands[0].dtype
    given = dtype if isinstance(dtype, list | tuple) else [dtype] * count
    if len(given) != count:
        raise DTypeError(located(f"{name!r} has {count} shapes, and {len(given)} dtypes; give one for each"))
    return tuple(map(parse_dtype, given))


def _check_buffers(calls: Sequence[ExternCall], buffers: Sequence[ExternBuffer], name: str) -> None:
    passed: dict[str, set[ExternBuffer]] = {}
    for call in calls:
        own = {each for each in call.arguments if isinstance(each, ExternBuffer)}
        if not own <= set(buffers):
            raise DTypeError(located(f"{call.function.name} gets a buffer of another extern than {name!r}"))
        passed.setdefault(call.function.kind, set()).update(own)
    for number, result in enumerate(each for each in buffers if each.is_result):
        if any(result not in each for each in passed.values()):
            raise DTypeError(located(f"nothing would write result {number} of {name!r}; pass outs[{number}]"))


def _by_position(call: ExternCall) -> tuple[Any, ...]:
    return tuple(each.position if isinstance(each, ExternBuffer) else each for each in call.arguments)


def _argument(value: Any, ctype: Any, label: str, conditions: list[SizeCondition]) -> ExternBuffer | Expr:
    """Return a buffer, or a number in the type in which it is passed."""
    code = getattr(ctype, "_type_", None)
    number = np.dtype(code).name if isinstance(code, str) and code in _NUMBER_CODES else None
    is_pointer = isinstance(ctype, type) and issubclass(ctype, ctypes.c_void_p | ctypes._Pointer)
    if isinstance(value, ExternBuffer):
        if ctype is not None and not is_pointer:
            raise DTypeError(located(f"{label} is {ctype.__name__}, and a buffer needs POINTER or c_void_p"))
        element = getattr(code, "_type_", None)
        held = "uint16" if value.dtype in HALVES else value.dtype
        if isinstance(element, str) and element in _NUMBER_CODES and np.dtype(element).name != held:
            raise DTypeError(
                located(f"{label} points to {np.dtype(element)}, and {value.name!r} is {value.dtype}")
            )
        return value
    if ctype is not None and number is None:
        raise DTypeError(located(f"{label} is {ctype.__name__}, so it takes a buffer, not {value!r}"))
    if isinstance(value, Tensor):
        raise DTypeError(
            located(f"{label} is a tensor; list {value.name!r} among the inputs, and pass its buffer")
        )
    if not isinstance(value, fold.SCALAR_TYPES):
        raise DTypeError(located(f"{label} must be a buffer or a number, not {type(value).__name__}"))
    scalar = const(value, "float64") if type(value) is float else fold.as_expr(value)
    if scalar.has & (Has.READ | Has.AXIS):
        raise DTypeError(located(f"{label} may use sizes and scalars, but no element or axis: `{scalar}`"))
    if number and number not in (*FLOATS, BOOL):
        if scalar.dtype in FLOATS:
            raise DTypeError(located(f"{label} is an integer, and `{scalar}` is {scalar.dtype}"))
        (low, high), (least, most) = integer_range(number), integer_range(INDEX)
        fits = simplify((fold.index(scalar) >= max(low, least)) & (fold.index(scalar) <= min(high, most)))
        conditions.append(SizeCondition(fits, f"{label} is {number}, which cannot hold {scalar}"))
        if isinstance(fits, Const) and fits is not TRUE:
            raise ShapeError(located(conditions[-1].message))
    scalar = fold.cast(scalar, number or scalar.dtype)
    # C widens these in a call.
    narrow = scalar.dtype == BOOL or BITS[scalar.dtype] < 32
    return fold.cast(scalar, "float32" if scalar.dtype in FLOATS else "int32") if narrow else scalar


def _launch(grid: Any, block: Any, name: str) -> tuple[tuple[Expr, ...], tuple[int, ...]]:
    blocks, threads = (tuple(each) if isinstance(each, list | tuple) else (each,) for each in (grid, block))

    def is_count(value: Any) -> bool:
        if isinstance(value, Expr):
            on_sizes = all(each.role is Role.SIZE for each in value.free) and not value.has & Has.READ
            return value.dtype == INDEX and on_sizes
        return isinstance(value, int | np.integer) and int(value) >= 0

    if not 1 <= len(blocks) <= 3 or not all(map(is_count, blocks)):
        raise ShapeError(located(f"grid= of {name} takes up to three counts of blocks, not {grid!r}"))
    if (
        not 1 <= len(threads) <= 3
        or not all(isinstance(each, int | np.integer) and each > 0 for each in threads)
        or math.prod(threads) > _MOST_THREADS
        or math.prod(threads[2:]) > _MOST_ALONG_Z
    ):
        limits = f"at most {_MOST_THREADS} in all and {_MOST_ALONG_Z} along z"
        raise ShapeError(
            located(f"block= of {name} takes up to three counts of threads, {limits}, not {block!r}")
        )
    return tuple(map(fold.index, blocks)), tuple(map(int, threads))
