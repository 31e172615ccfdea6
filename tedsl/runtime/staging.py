"""A whole call on arrays in host memory, whatever their library and layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl.ir.dtypes import numpy_dtype
from tedsl.ir.signature import Parameter, Signature
from tedsl.runtime import allocate
from tedsl.runtime.arguments import (
    Binding,
    bind,
    is_array_parameter,
    label,
    overlap_error,
    read_only_error,
    spread,
)
from tedsl.runtime.arrays import dtype_name, host_view, note_written, output_wrapper

_OVERLAP_EFFORT = 10**6


def run_on_host(signature: Signature, args: Sequence[Any], run: Callable[[list[Any], Binding], None]) -> Any:
    """Check ``args``, call ``run``, and return the outputs.

    ``run`` gets a contiguous, aligned NumPy array for each array parameter, ``None`` for the others,
    and a binding whose slots are complete. An argument is copied only if it is not such an array.
    """
    return through_views(signature, args, lambda *views: run_on_numpy(signature, views, run))


def through_views(signature: Signature, args: Sequence[Any], call: Callable[..., Any]) -> Any:
    """Give ``call`` NumPy views of the arrays in ``args``, and return its result in their library."""
    values = spread(signature, args)
    views = [view_argument(signature, position, value) for position, value in enumerate(values)]
    result = call(*[view for view in views if view is not None or len(args) == len(values)])
    positions = {id(view): position for position, view in enumerate(views)}
    wrap = output_wrapper(args)

    def restore(array: np.ndarray) -> Any:
        position = positions.get(id(array))
        if position is not None:
            note_written(values[position])
            if signature.parameters[position].role == "output":
                return values[position]
        return wrap(array) if wrap else array

    return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)


def run_on_numpy(signature: Signature, args: Sequence[Any], run: Callable[[list[Any], Binding], None]) -> Any:
    """``run_on_host``, for arrays that are all NumPy's."""
    parameters = signature.parameters
    values = spread(signature, args)
    binding = bind_arrays(signature, values)
    given: list[Any] = [
        value if is_array_parameter(p) else None for p, value in zip(parameters, values, strict=True)
    ]
    outputs = [position for position, parameter in enumerate(parameters) if parameter.role == "output"]
    for position in outputs:
        if given[position] is not None:
            check_output(signature, position, given)

    arrays = [_conforming(*each) for each in zip(parameters, given, binding.shapes, strict=True)]
    for position in outputs:
        source = parameters[position].overwrites
        if source is not None:
            arrays[position] = arrays[source] = _overwritable(position, source, arrays)
    for position, array in enumerate(arrays):
        if array is not None:
            binding.slots[position] = allocate.address(array)
    run(arrays, binding)

    for position in outputs:
        if given[position] is not None and given[position] is not arrays[position]:
            np.copyto(given[position], arrays[position])
            arrays[position] = given[position]
    return arrays[outputs[0]] if len(outputs) == 1 else tuple(arrays[position] for position in outputs)


def bind_arrays(signature: Signature, values: Sequence[Any]) -> Binding:
    """``bind``, for NumPy arrays."""
    facts = [
        (dtype_name(value.dtype), value.shape)
        if value is not None and is_array_parameter(parameter)
        else value
        for parameter, value in zip(signature.parameters, values, strict=True)
    ]
    return bind(signature, facts)


def conforms(array: np.ndarray) -> bool:
    """Tell whether a kernel can use the array's memory as it is."""
    flags = array.flags
    # An empty array's address may be anything, and a kernel may form addresses from it.
    return flags.c_contiguous and flags.aligned and array.dtype.isnative and array.size > 0


def view_argument(signature: Signature, position: int, value: Any) -> Any:
    """Return an array argument as a NumPy array, and any other as it is."""
    parameter = signature.parameters[position]
    if type(value) is np.ndarray or value is None or not is_array_parameter(parameter):
        return value
    if parameter.role == "input" and not parameter.shape and type(value) in (int, float, bool):
        return _number_as_array(value, numpy_dtype(parameter.dtype))
    view = host_view(value, label(signature, position))
    if isinstance(value, np.generic):
        view.flags.writeable = False
    return view


def _number_as_array(value: float, dtype: np.dtype) -> np.ndarray:
    """Give a Python number the parameter's dtype if it fits, or else its own, for the error to name."""
    if dtype.kind in "iu":
        fits = type(value) is int and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    else:
        fits = type(value) is bool if dtype.kind == "b" else type(value) is float or abs(value) < 2**63
    return np.array(value, dtype if fits else None)


def check_output(signature: Signature, position: int, views: Sequence[Any]) -> None:
    """Refuse an output that is read-only, or that shares memory with itself or another of ``views``."""
    output = views[position]
    if output.size == 0:
        return
    if not output.flags.c_contiguous and _overlaps_itself(output):
        raise overlap_error(signature, position, position)
    if not output.flags.writeable:
        raise read_only_error(signature, position)
    for other, view in enumerate(views):
        in_place = other == signature.parameters[position].overwrites and _same_memory(output, view)
        if other != position and view is not None and not in_place and _overlap(output, view):
            raise overlap_error(signature, position, other)


def _overlaps_itself(array: np.ndarray) -> bool:
    """Tell whether some axis steps by less than the axes inside it span."""
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < span:
            return True
        span += stride * (extent - 1)
    return False


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _same_memory(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or (
        a.strides == b.strides and a.dtype == b.dtype and allocate.address(a) == allocate.address(b)
    )


def _conforming(parameter: Parameter, view: Any, shape: tuple[int, ...]) -> Any:
    if not is_array_parameter(parameter) or (view is not None and conforms(view)):
        return view
    if parameter.overwrites is not None:
        return None
    array = allocate.empty(shape, numpy_dtype(parameter.dtype))
    if parameter.role == "input":
        np.copyto(array, view)
    return array


def _overwritable(output: int, source: int, arrays: Sequence[Any]) -> np.ndarray:
    """Return memory that holds the input ``source``, and that the kernel may write ``output`` over."""
    values, destination = arrays[source], arrays[output]
    if destination is None:
        others = (array for position, array in enumerate(arrays) if position != source and array is not None)
        if values.flags.writeable and not any(_overlap(values, other) for other in others):
            return np.asarray(values)
        destination = allocate.empty(values.shape, values.dtype)
    if not _same_memory(destination, values):
        np.copyto(destination, values)
    return np.asarray(destination)
