"""NumPy's indexing: ``x[1:, None, ::-1]``, and ``x[rows, columns]`` with tensors of integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tedsl.errors import BoundsError, DTypeError, ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, INTEGERS, UNSIGNED
from tedsl.ir.expr import Expr, Has
from tedsl.ir.facts import Facts
from tedsl.lang import tag
from tedsl.lang.accesses import is_sorted_position
from tedsl.lang.broadcast import broadcast_read, broadcast_shape
from tedsl.lang.compute import compute
from tedsl.lang.declare import as_shape
from tedsl.lang.tensor import Extent, Tensor, as_view
from tedsl.ops._arguments import as_indices, as_tensor, inserted, is_integer, shown


def wrapped(index: Any, extent: Extent) -> Expr:
    """Count a negative index from the end. One before the start stays, for the error to show."""
    if isinstance(index, Expr) and index.dtype in UNSIGNED:
        # The top half of uint64 would turn negative as an index, and is refused as that.
        return fold.index(index)
    index = fold.index(index)
    if is_sorted_position(index, fold.index(extent)):
        return index
    if not index.free and not index.has & Has.READ:
        return index + extent if index < 0 else index
    return fold.select((index < 0) & (index >= -extent), index + extent, index)


def _from_front(bound: Any, if_positive: Any, if_negative: Any) -> Expr:
    negative = Facts().decide(fold.index(bound) < 0)
    return fold.select(negative, fold.index(if_negative), fold.index(if_positive))


def _steps(x: Tensor, key: slice, extent: Extent) -> tuple[Expr, int, Expr]:
    """Return the first index, the step and the number of elements of a slice."""
    for bound in key.start, key.stop:
        is_size = isinstance(bound, Expr) and bound.dtype in INTEGERS and not bound.has & Has.READ
        if not (bound is None or is_integer(bound) or is_size):
            message = f"a slice of {x.name!r} needs integers or sizes as its bounds, not {bound!r}"
            raise DTypeError(located(f"{message}; for positions held in a tensor, use ops.take"))
    step = 1 if key.step is None else key.step
    if not is_integer(step) or step == 0:
        raise ShapeError(located(f"a slice of {x.name!r} needs a Python integer other than 0 as its step"))
    start, stop, step = (_within_reach(each) for each in (key.start, key.stop, step))
    if step < 0:
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        first, _, length = _steps(x, slice(start, stop, -step), extent)
        return extent - 1 - first, step, length
    first = fold.index(0) if start is None else _from_front(start, start, fold.maximum(extent + start, 0))
    end = extent if stop is None else _from_front(stop, fold.minimum(stop, extent), extent + stop)
    return first, step, fold.maximum(fold.ceil_divide(end - first, step), 0)


def _within_reach(bound: Any) -> Any:
    """Limit a bound such as ``sys.maxsize``, so that sums with it cannot overflow."""
    return max(-(2**60), min(int(bound), 2**60)) if is_integer(bound) else bound


def _entry(x: Tensor, key: Any) -> Any:
    if key is None or key is Ellipsis or isinstance(key, slice) or is_integer(key):
        return key
    if isinstance(key, Expr) and key.dtype in INTEGERS and not key.has & Has.READ:
        return key
    index = key if isinstance(key, list) and not key else as_tensor(key, f"an index of {x.name!r}")
    if isinstance(index, Tensor) and index.dtype == BOOL:
        raise DTypeError(
            located(
                f"{x.name!r} cannot be indexed by a mask, because the result's shape would depend on data; "
                "use ops.where(mask, x, 0), and ops.sum(mask) for the count"
            )
        )
    return as_indices(index, f"an index of {x.name!r}")


def _check_constant(x: Tensor, axis: int, key: Any) -> None:
    extent = x.shape[axis]
    if is_integer(key) and isinstance(extent, int) and not -extent <= key < extent:
        raise BoundsError(located(f"{shown(x)}, so the index {key} is outside axis {axis}"))


def _place_of_gathered(keys: Sequence[Any], spare: int) -> int:
    """NumPy's rule: adjacent index tensors and integers give their axes in place, others in front."""
    places = [k for k, key in enumerate(keys) if isinstance(key, Tensor | Expr) or is_integer(key)]
    if not places or places[-1] - places[0] >= len(places):
        return 0
    return sum(spare if key is Ellipsis else 1 for key in keys[: places[0]])


class Selection(NamedTuple):
    """The elements that a key selects. The axes of its index tensors, ``gathered``, stand at ``place``."""

    source: Tensor
    shape: tuple[Extent, ...]
    slices: dict[int, tuple[Expr, int, int]]
    """For an axis of the source: the first index, the step, and its place among the axes not gathered."""
    picks: dict[int, Any]
    """For each other axis, an integer or a tensor of them."""
    gathered: tuple[Extent, ...]
    place: int

    def picked(self, inner: Sequence[Expr]) -> dict[int, Expr]:
        """Return the indices on the picked axes, at a point of ``gathered``."""
        return {
            axis: wrapped(
                broadcast_read(pick, inner) if isinstance(pick, Tensor) else pick, self.source.shape[axis]
            )
            for axis, pick in self.picks.items()
        }

    def indices(self, *i: Expr) -> list[Expr]:
        """Return the indices in the source of the selected element at ``i``."""
        end = self.place + len(self.gathered)
        outer, found = (*i[: self.place], *i[end:]), self.picked(i[self.place : end])
        found |= {axis: first + outer[source] * step for axis, (first, step, source) in self.slices.items()}
        return [found[axis] for axis in range(self.source.ndim)]


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return ``x[key]``."""
    chosen = selection(x, key)
    name = "take" if any(isinstance(pick, Tensor) for pick in chosen.picks.values()) else "slice"
    result = compute(chosen.shape, lambda *i: x(*chosen.indices(*i)), name, tag.INJECTIVE)
    return as_view(result) if name == "slice" else result


def selection(x: Tensor, key: Any) -> Selection:
    given = [_entry(x, each) for each in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(each is not None and each is not Ellipsis for each in given)
    ellipses = sum(each is Ellipsis for each in given)
    if spare < 0 or ellipses > 1:
        raise ShapeError(located(f"{shown(x)}, so it takes at most {x.ndim} indices and one `...`"))
    given += [] if ellipses else [Ellipsis]
    keys = [part for each in given for part in ([slice(None)] * spare if each is Ellipsis else [each])]

    shape: list[Extent] = []
    slices: dict[int, tuple[Expr, int, int]] = {}
    picks: dict[int, Any] = {}
    for each in keys:
        axis = len(slices) + len(picks)
        if each is None:
            shape.append(1)
        elif isinstance(each, slice):
            first, step, length = _steps(x, each, x.shape[axis])
            slices[axis] = first, step, len(shape)
            shape.append(length)
        else:
            _check_constant(x, axis, each)
            picks[axis] = each
    tensors = [each for each in picks.values() if isinstance(each, Tensor)]
    gathered = broadcast_shape(tensors) if tensors else ()
    place = _place_of_gathered(given, spare)
    return Selection(x, as_shape(inserted(shape, place, *gathered), x.name), slices, picks, gathered, place)
