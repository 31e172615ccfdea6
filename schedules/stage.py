"""A stage: one operation's loops, where they run, and the primitives that change them.

Each primitive checks everything before it changes anything, so a refusal leaves the schedule as it was.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from tedsl.errors import ScheduleError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import TRUE, ZERO, Axis, Const, Expr, Has, Range, Role
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import to_polynomial
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import LoopKind, Scope
from tedsl.lang.tensor import ComputeOp, LoopOp, Tensor, same_shape
from tedsl.schedules import legality
from tedsl.schedules.marks import is_settled, mark
from tedsl.schedules.relations import Align, Fuse, Relation, Split, split_extents
from tedsl.schedules.threads import UNSIZED, VIRTUAL
from tedsl.schedules.trace import recorded

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule

_LARGEST_FACTOR = 2**40
_MOST_FUSED = 2**52


class Place(NamedTuple):
    """Just inside the loop over ``axis`` of ``stage``."""

    stage: Stage
    axis: Axis


class Lookahead(NamedTuple):
    tensor: Tensor
    axis: Axis
    offset: Expr
    along: int | None


class Stage:
    """The schedule of one operation: ``s[tensor]``. Its attributes are for reading."""

    def __init__(self, schedule: Schedule, op: Any, number: int, name: str) -> None:
        self._schedule = schedule
        self._number = number
        self.name = name
        """Unique in the schedule: ``s[name]`` is this stage."""
        self.origin_op = op
        """The operation whose tensors other stages read."""
        self.op = op
        """The current definition, which ``cache_read``, ``cache_write`` and ``rfactor`` replace."""
        self._leaves: list[Axis] = [*op.axis, *op.reduce_axis] if isinstance(op, LoopOp) else []
        self._units: list[Axis] = []
        self._relations: list[Relation] = []
        self._kinds: dict[Axis, LoopKind] = {}
        self._threads: dict[Axis, str] = {}
        self._inlined = False
        self._at: Place | None = None
        self._with: Place | None = None
        self._guests: dict[Stage, None] = {}
        """The stages that are computed at, or with, one of this stage's loops."""
        self._scan: Stage | None = None
        """The scan in whose step this stage runs."""
        self._scope: Scope | None = None
        self._storage_order: tuple[int, ...] | None = None
        self._predicate: Expr = TRUE
        self._prefetches: list[Lookahead] = []
        self._streams = False
        self._lodging: Tensor | None = None

    @property
    def leaf_iter_vars(self) -> tuple[Axis, ...]:
        """The loops, outermost first."""
        return tuple(self._leaves)

    def output(self, index: int = 0) -> Tensor:
        """Return a tensor that this stage computes."""
        return self.origin_op.output(index)

    def __repr__(self) -> str:
        loops, place = self._described()
        return f"Stage({self.name}[{loops}]{place})"

    def _described(self) -> tuple[str, str]:
        """Return the loops, and where the stage is computed and kept, as text."""
        loops = ", ".join(
            f"{axis.name}: {axis.extent}"
            + (f" {self._threads.get(axis) or self._kinds[axis].value}" if axis in self._kinds else "")
            for axis in self._leaves
        )
        where = " inlined" if self._inlined else ""
        for word, place in ("at", self._at), ("with", self._with):
            where += f" {word} {place.stage.name}.{place.axis.name}" if place else ""
        return loops, where + (f" in {self._scope}" if self._scope else "")

    @recorded
    def split(self, parent: Axis, factor: Any = None, nparts: Any = None) -> tuple[Axis, Axis]:
        """Split a loop into an outer and an inner one, of ``factor`` inner or ``nparts`` outer iterations."""
        position = self._free_position(parent, "split")
        if (factor is None) == (nparts is None):
            self._refuse("split", "give exactly one of factor= and nparts=")
        size = self._size(nparts if factor is None else factor, "split")
        extents = split_extents(parent.extent, size, factor is not None)
        outer, inner = (
            Axis(f"{parent.name}.{part}", Range(ZERO, extent), parent.kind)
            for part, extent in zip(("outer", "inner"), extents, strict=True)
        )
        self._relations.append(Split(parent, outer, inner, size, factor is not None))
        self._leaves[position : position + 1] = outer, inner
        self._move_guests(parent, inner)
        return outer, inner

    @recorded
    def fuse(self, *axes: Axis) -> Axis:
        """Merge adjacent loops, given outermost first, into one. With none, add a loop of one iteration."""
        if not axes:
            return self._add_unit_loop()
        positions = [self._free_position(axis, "fuse") for axis in axes]
        if len(axes) == 2 and positions[0] == positions[1] + 1:
            axes, positions = axes[::-1], positions[::-1]
        if positions != list(range(positions[0], positions[0] + len(axes))):
            self._refuse(
                "fuse", f"{_listed(axes)} are not adjacent in {_listed(self._leaves)}; reorder them first"
            )
        if len({axis.kind for axis in axes}) > 1:
            self._refuse("fuse", f"{_listed(axes)} mix {' and '.join(sorted({a.kind for a in axes}))} axes")
        for axis in axes[:-1]:
            if user := self._user_of(axis):
                self._refuse("fuse", f"{user} at {axis.name}, which would vanish; fuse first")
        scales = (max(map(abs, to_polynomial(axis.extent).values()), default=0) for axis in axes)
        if math.prod(scales) > _MOST_FUSED:
            self._refuse("fuse", f"{_listed(axes)} would make over 2**52 iterations; use smaller factors")
        fused = axes[0]
        for inner in axes[1:]:
            extent = simplify(fused.extent * inner.extent)
            outer, fused = fused, Axis(f"{fused.name}.{inner.name}", Range(ZERO, extent), fused.kind)
            self._relations.append(Fuse(outer, inner, fused))
        self._leaves[positions[0] : positions[-1] + 1] = (fused,)
        self._move_guests(axes[-1], fused)
        return fused

    @recorded
    def reorder(self, *axes: Axis) -> None:
        """Put these loops in this order, in the places that they now hold."""
        positions = sorted(self._position(axis, "reorder") for axis in axes)
        if len(set(axes)) != len(axes):
            self._refuse("reorder", f"{_listed(axes)} names a loop twice")
        leaves = list(self._leaves)
        for position, axis in zip(positions, axes, strict=True):
            if leaves[position] is not axis:
                self._check_unshared(position, "reorder")
            leaves[position] = axis
        steps = ([axis for axis in order if axis.kind == "scan"] for order in (leaves, self._leaves))
        if any(new is not old for new, old in zip(*steps, strict=True)):
            self._refuse("reorder", "the steps of a scan must stay in order")
        self._leaves = leaves

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: Any, y_factor: Any
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops and return ``x.outer, y.outer, x.inner, y.inner``, in their new order."""
        for axis, factor in (x_parent, x_factor), (y_parent, y_factor):
            self._free_position(axis, "tile")
            self._size(factor, "tile")
        if x_parent is y_parent or x_parent.kind == y_parent.kind == "scan":
            self._refuse("tile", "it needs two different axes, at most one of them a scan's")
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    @recorded
    def align(self, axis: Axis, multiple: int, tensor: Tensor | None = None) -> Axis:
        """Start a loop early, so that splitting it by ``multiple`` gives aligned runs of ``tensor``.

        ``tensor`` is one that the stage reads, by default its own. The extra iterations do nothing.
        """
        position = self._free_position(axis, "align")
        size = self._size(multiple, "align")
        if not isinstance(size, Const) or not isinstance(self.op, ComputeOp):
            self._refuse("align", "it needs a te.compute and a constant multiple")
        if any(isinstance(relation, Align) for relation in self._relations):
            self._refuse("align", "one of its loops is already aligned")
        tensor = self.output() if tensor is None else self._schedule._tensor(tensor)
        aligned = Axis(axis.name, Range(ZERO, simplify(axis.extent + size.value - 1)), axis.kind)
        self._relations.append(Align(axis, aligned, size.value, tensor))
        self._leaves[position] = aligned
        self._move_guests(axis, aligned)
        return aligned

    @recorded
    def parallel(self, var: Axis) -> None:
        """Share a loop's iterations among the CPU's threads."""
        mark(self, var, LoopKind.PARALLEL, "parallel")

    @recorded
    def vectorize(self, var: Axis) -> None:
        """Run a loop's iterations as the lanes of vectors. A reduction keeps one partial result a lane."""
        for axis, kind in self._kinds.items():
            if kind is LoopKind.VECTOR and axis is not var:
                self._refuse("vectorize", f"{axis.name} is already vectorised; fuse the two, or unroll one")
        mark(self, var, LoopKind.VECTOR, "vectorize")

    @recorded
    def unroll(self, var: Axis) -> None:
        """Write out each iteration of a loop. One whose extent turns out symbolic stays a loop."""
        mark(self, var, LoopKind.UNROLLED, "unroll")

    @recorded
    def serial(self, var: Axis) -> None:
        """Take back ``parallel``, ``vectorize``, ``unroll`` or ``bind``: the iterations run in turn again."""
        position = self._position(var, "serial")
        if self._with and position < legality.depth(self._with):
            self._refuse("serial", f"{var.name} is a loop of {self._with.stage.name!r}; change it there")
        for member in legality.sharing(self, position):
            member._kinds.pop(member._leaves[position], None)
            member._threads.pop(member._leaves[position], None)

    @recorded
    def bind(self, ivar: Axis, thread_ivar: Axis) -> None:
        """Give each GPU block or thread one iteration of a loop. Threads combine a reduction's results."""
        self._position(ivar, "bind")
        if not isinstance(thread_ivar, Axis) or thread_ivar.kind != "thread":
            self._refuse(
                "bind", f'{thread_ivar!r} is no thread axis; pass te.thread_axis("threadIdx.x") or the like'
            )
        tag = thread_ivar.name
        if tag == VIRTUAL:
            return mark(self, ivar, LoopKind.UNROLLED, "bind")
        for axis, other in self._threads.items():
            if other == tag:
                self._refuse(
                    "bind", f"{tag} is already bound to {axis.name}; fuse the loops, or use another index"
                )
        wanted = thread_ivar.extent
        if wanted is not UNSIZED and is_settled(self, ivar) and Facts().proves(ivar.extent > wanted):
            self._refuse(
                "bind", f"{ivar.name} has {ivar.extent} iterations, but {tag} only {wanted}; split it"
            )
        mark(self, ivar, LoopKind.THREAD, "bind", tag)
        self._threads[ivar] = tag

    @recorded
    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """Compute, inside a loop of ``parent``, just the part of this tensor that the iteration needs."""
        place = self._place(parent, scope, "compute_at")
        legality.check_compute_at(self, place)
        self._move(at=place)

    @recorded
    def compute_with(self, leader: Stage, axis: Axis) -> None:
        """Share ``leader``'s loops, from the outermost down to ``axis``, in place of as many of its own."""
        place = self._place(leader, axis, "compute_with")
        legality.check_compute_with(self, place)
        self._move(fused=place)

    @recorded
    def compute_inline(self) -> None:
        """Store nothing: each reader evaluates the formula where it needs the value."""
        legality.check_inline(self)
        self._move(inlined=True)

    @recorded
    def compute_root(self) -> None:
        """Compute the whole tensor before its readers start. This is the default."""
        self._require_loops("compute_root", inlined_too=True)
        self._move()

    @recorded
    def set_scope(self, scope: str) -> None:
        """Keep the tensor in "global", "shared" or "local" GPU memory. The CPU has one memory."""
        self._require_loops("set_scope")
        checked = legality.check_scope(self, scope, "set_scope")
        if checked != "global":
            legality.check_own_storage(self, "set_scope")
        self._scope = checked

    @recorded
    def reorder_storage(self, *axes: Axis) -> None:
        """Lay the tensor out with its axes in this order, the last one contiguous."""
        self._require_loops("reorder_storage")
        legality.check_own_storage(self, "reorder_storage")
        positions = {axis: position for position, axis in enumerate(self.op.axis)}
        if (
            len(axes) != len(positions)
            or not all(isinstance(a, Axis) for a in axes)
            or set(axes) != set(positions)
        ):
            self._refuse("reorder_storage", f"give each of {_listed(self.op.axis)} once")
        self._storage_order = tuple(positions[axis] for axis in axes)

    @recorded
    def store_in(self, output: Tensor) -> None:
        """Keep the tensor in the memory of an output of its shape and type, until that output is written.

        This saves memory and cache. Where the loops would make it unsafe, the tensor keeps its own memory.
        """
        self._require_loops("store_in")
        legality.check_own_storage(self, "store_in")
        output = self._schedule._tensor(output)
        own, host = self.output(), self._schedule[output]
        if (
            not self._schedule._is_output(host)
            or own.dtype != output.dtype
            or not same_shape(own.shape, output.shape)
        ):
            self._refuse("store_in", f"{output.name!r} is not an output of its shape and dtype")
        self._lodging = output

    @recorded
    def set_store_predicate(self, predicate: Expr) -> None:
        """Choose which of the threads that share a reduction writes its result."""
        self._require_loops("set_store_predicate")
        self._predicate = legality.check_predicate(self, predicate)

    @recorded
    def prefetch(self, tensor: Tensor, var: Axis, offset: Any, along: int | None = None) -> None:
        """In each iteration of ``var``, fetch the part of ``tensor`` needed ``offset`` iterations on.

        With ``along``, look ``offset`` elements further along that axis of the tensor instead. The loop may
        then read, in place of ``tensor``, another of the same shape, such as a copy.
        """
        self._position(var, "prefetch")
        tensor = self._schedule._tensor(tensor)
        if along is not None and (type(along) is not int or not -tensor.ndim <= along < tensor.ndim):
            self._refuse("prefetch", f"{tensor.name!r} has no axis {along!r} to look along")
        self._prefetches.append(Lookahead(tensor, var, self._size(offset, "prefetch", 0), along))

    @recorded
    def stream(self) -> None:
        """Write the tensor past the caches, which pays when it is too large to stay in them."""
        self._require_loops("stream")
        self._streams = True

    def _refuse(self, primitive: str, reason: str) -> NoReturn:
        raise ScheduleError(located(f"cannot {primitive} {self.origin_op.name!r}: {reason}"))

    def _require_loops(self, primitive: str, inlined_too: bool = False) -> None:
        if not isinstance(self.op, LoopOp):
            self._refuse(
                primitive, "it is an input, and has no loops; use s.cache_read to make a copy that has"
            )
        if self._inlined and not inlined_too:
            self._refuse(primitive, "it is inlined, and has no loops; call compute_root first")

    def _position(self, axis: Any, primitive: str) -> int:
        self._require_loops(primitive)
        for position, leaf in enumerate(self._leaves):
            if leaf is axis:
                return position
        name = axis.name if isinstance(axis, Axis) else repr(axis)
        self._refuse(
            primitive,
            f"{name} is not one of its loops, which are {_listed(self._leaves)}. Use the axes of "
            "s[tensor].op, or after a split or a fuse the ones that it returned",
        )

    def _free_position(self, axis: Any, primitive: str) -> int:
        """Return the position of a loop that may be replaced."""
        position = self._position(axis, primitive)
        if axis in self._kinds:
            kind = self._threads.get(axis) or self._kinds[axis].value
            self._refuse(primitive, f"{axis.name} is already marked {kind}; {primitive} before marking")
        self._check_unshared(position, primitive)
        return position

    def _check_unshared(self, position: int, primitive: str) -> None:
        for follower in (self, *self._guests):
            place = follower._with
            if place and (follower is self or place.stage is self) and position < legality.depth(place):
                self._refuse(
                    primitive,
                    f"{follower.name!r} and {place.stage.name!r} share the loop "
                    f"{self._leaves[position].name}; {primitive} before compute_with",
                )

    def _size(self, value: Any, primitive: str, least: int = 1) -> Expr:
        if isinstance(value, int | np.integer) and not isinstance(value, bool):
            if least <= value <= _LARGEST_FACTOR:
                return fold.index(int(value))
        elif isinstance(value, Const) and value.dtype == INDEX:
            return self._size(value.value, primitive, least)
        elif isinstance(value, Expr) and value.dtype == INDEX:
            on_sizes = all(variable.role is Role.SIZE for variable in value.free)
            if on_sizes and not value.has & (Has.READ | Has.CALL):
                return simplify(fold.maximum(value, least))
        self._refuse(
            primitive, f"expected an integer from {least} to 2**40, or an expression of sizes, not {value!r}"
        )

    def _place(self, stage: Any, axis: Any, primitive: str) -> Place:
        self._require_loops(primitive, inlined_too=True)
        if not isinstance(stage, Stage) or stage._schedule is not self._schedule:
            self._refuse(primitive, f"expected a stage of this schedule, s[tensor], not {stage!r}")
        stage._position(axis, f"{primitive} a loop of")
        return Place(stage, axis)

    def _move(self, at: Place | None = None, fused: Place | None = None, inlined: bool = False) -> None:
        if old := self._at or self._with:
            del old.stage._guests[self]
        self._at, self._with, self._inlined = at, fused, inlined
        if new := at or fused:
            new.stage._guests[self] = None

    def _user_of(self, axis: Axis) -> str | None:
        """Say what is tied to a loop, if anything is."""
        for guest in self._guests:
            place = guest._at or guest._with
            if place and place.axis is axis:
                return f"{guest.name!r} is computed"
        return next(
            (f"{each.tensor.name!r} is prefetched" for each in self._prefetches if each.axis is axis), None
        )

    def _move_guests(self, old: Axis, new: Axis) -> None:
        for guest in self._guests:
            if guest._at and guest._at.axis is old:
                guest._at = Place(self, new)
        self._prefetches = [
            each._replace(axis=new) if each.axis is old else each for each in self._prefetches
        ]

    def _add_unit_loop(self) -> Axis:
        self._require_loops("fuse")
        self._check_unshared(0, "fuse")
        unit = Axis("once", Range(ZERO, fold.index(1)))
        self._units.append(unit)
        self._leaves.insert(0, unit)
        return unit

    def _roots(self) -> dict[Axis, Expr]:
        """Return each axis that no relation made, with its full extent."""
        return {axis: axis.extent for axis in (*self._units, *self.op.axis, *self.op.reduce_axis)}


def _listed(axes: Sequence[Axis]) -> str:
    return f"[{', '.join(axis.name for axis in axes)}]"
