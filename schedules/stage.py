"""A stage: one operation's loops, where they run, and the primitives that change them.

``reshaping`` makes new loops, ``loop_annotations`` says how they run, and ``legality`` where a stage may go.
Each primitive checks everything before it changes anything, so a refusal leaves the schedule as it was.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tedsl.errors import ScheduleError, located
from tedsl.ir.expr import TRUE, Axis, Expr
from tedsl.ir.members import Members
from tedsl.ir.stmt import LoopKind
from tedsl.lang.tensor import ExternOp, LoopOp, Tensor, same_shape
from tedsl.schedules import legality, loop_annotations, reshaping
from tedsl.schedules.intrinsics import Intrinsic, MatrixInstruction
from tedsl.schedules.relations import IterationSpace, Relation, listed
from tedsl.schedules.trace import recorded

if TYPE_CHECKING:
    from tedsl.schedules.schedule import Schedule


_MOST_BUFFERS = 8
_WIDEST_ALIGNMENT = 2**16


class Place(NamedTuple):
    """Just inside the loop over ``axis`` of ``stage``."""

    stage: Stage
    axis: Axis


class Lookahead(NamedTuple):
    tensor: Tensor
    axis: Axis
    offset: Expr
    along: int | None


class Tensorized(NamedTuple):
    """``intrinsic`` replaces the loop over ``axis``, with those inside it."""

    axis: Axis
    intrinsic: Intrinsic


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
        self._virtual: set[Axis] = set()
        """The unrolled loops that are bound to "vthread"."""
        self._tensorized: Tensorized | None = None
        self._pragmas: dict[Axis, dict[str, int]] = {}
        self._inlined = False
        self._at: Place | None = None
        self._with: Place | None = None
        self._attached: dict[Stage, None] = {}
        """The stages that are computed at, or with, one of this stage's loops."""
        self._copy_of: Stage | None = None
        """The stage that ``rematerialize`` made this one from."""
        self._scan: Stage | None = None
        """The scan in whose step this stage runs."""
        self._scope: str | None = None
        """One of ``legality.SCOPES``."""
        self._storage_order: tuple[int, ...] | None = None
        self._alignments: dict[int, tuple[int, int]] = {}
        """The factor and the offset of an axis's stride, by its position."""
        self._buffers = 1
        self._predicate: Expr = TRUE
        self._prefetches: list[Lookahead] = []
        self._streams = False
        self._stored_in: Tensor | None = None

    @property
    def leaf_iter_vars(self) -> tuple[Axis, ...]:
        """The loops, outermost first."""
        return Members(self._leaves)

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
        if self._tensorized:
            where += f" by {self._tensorized.intrinsic.name} from {self._tensorized.axis.name}"
        return loops, where + (f" in {self._scope}" if self._scope else "")

    @recorded
    def split(self, parent: Axis, factor: Any = None, nparts: Any = None) -> tuple[Axis, Axis]:
        """Split a loop into an outer and an inner one, of ``factor`` inner or ``nparts`` outer iterations."""
        return reshaping.split(self, parent, factor, nparts)

    @recorded
    def fuse(self, *axes: Axis) -> Axis:
        """Merge adjacent loops, given outermost first, into one. With none, add a loop of one iteration."""
        return reshaping.fuse(self, axes)

    @recorded
    def reorder(self, *axes: Axis) -> None:
        """Permute these loops into this order, outermost first. The other loops do not move."""
        reshaping.reorder(self, axes)

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: Any, y_factor: Any
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops and return ``x.outer, y.outer, x.inner, y.inner``, in their new order."""
        return reshaping.tile(self, x_parent, y_parent, x_factor, y_factor)

    @recorded
    def align(self, axis: Axis, multiple: int, tensor: Tensor | None = None) -> Axis:
        """Start a loop early, so that splitting it by ``multiple`` gives aligned runs of ``tensor``.

        ``tensor`` is one that the stage reads, by default its own. The extra iterations do nothing.
        """
        return reshaping.align(self, axis, multiple, tensor)

    @recorded
    def parallel(self, var: Axis) -> None:
        """Share a loop's iterations among the CPU's threads."""
        loop_annotations.annotate(self, var, LoopKind.PARALLEL, "parallel")

    @recorded
    def vectorize(self, var: Axis) -> None:
        """Run a loop's iterations as the lanes of vectors. A reduction keeps one partial result a lane."""
        loop_annotations.vectorize(self, var)

    @recorded
    def unroll(self, var: Axis) -> None:
        """Unroll a loop completely. One whose extent turns out symbolic stays a loop."""
        loop_annotations.annotate(self, var, LoopKind.UNROLLED, "unroll")

    @recorded
    def serial(self, var: Axis) -> None:
        """Remove an annotation, such as ``parallel`` or ``tensorize``: the iterations run in turn again."""
        loop_annotations.clear(self, var)

    @recorded
    def bind(self, ivar: Axis, thread_ivar: Axis) -> None:
        """Bind a loop to GPU blocks or threads, an iteration each. Threads combine a reduction's results."""
        loop_annotations.bind(self, ivar, thread_ivar)

    @recorded
    def tensorize(self, var: Axis, intrinsic: str) -> None:
        """Replace a loop of a sum, with those inside it, by the intrinsic of this name.

        The loops must do what the intrinsic does, which is checked when the kernel is built.
        """
        self._tensorized = Tensorized(var, loop_annotations.check_tensorize(self, var, intrinsic))

    @recorded
    def pragma(self, var: Axis, pragma_type: str, pragma_value: int | None = None) -> None:
        """Set one of TVM's limits on automatic unrolling, for a loop and all that runs inside it."""
        loop_annotations.add_pragma(self, var, pragma_type, pragma_value)

    @recorded
    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """Compute, inside a loop of ``parent``, just the part of this tensor that the iteration needs."""
        place = self._place(parent, scope, "compute_at")
        legality.check_compute_at(self, place)
        self._move(at=place)

    @recorded
    def compute_with(self, leader: Stage, axis: Axis) -> None:
        """Fuse this stage's outer loops with those of ``leader``, from the outermost down to ``axis``."""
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
        """Keep the tensor in "global", "shared", "warp" or "local" GPU memory, or in fragments."""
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
            self._refuse("reorder_storage", f"give each of {listed(self.op.axis)} once")
        self._storage_order = tuple(positions[axis] for axis in axes)

    @recorded
    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pad the tensor until the stride of ``axis``, in elements, is ``offset`` modulo ``factor``."""
        self._require_loops("storage_align")
        legality.check_own_storage(self, "storage_align")
        stored = [self.op.axis[k] for k in self._storage_order or range(len(self.op.axis))]
        if not any(axis is each for each in stored[:-1]):
            self._refuse("storage_align", f"give one of {listed(stored)} but the last, which is contiguous")
        if (
            type(factor) is not int
            or type(offset) is not int
            or not 0 <= offset < factor <= _WIDEST_ALIGNMENT
        ):
            self._refuse(
                "storage_align",
                f"expected integers with 0 <= offset < factor <= {_WIDEST_ALIGNMENT}, "
                f"not factor={factor!r} and offset={offset!r}",
            )
        position = next(k for k, each in enumerate(self.op.axis) if each is axis)
        self._alignments[position] = factor, offset

    @recorded
    def double_buffer(self, stages: int = 2) -> None:
        """Fill a shared tile ``stages - 1`` iterations ahead, in the serial loop that it is computed at.

        Where its formula needs what the same launch computes, or on a CPU, it keeps one buffer.
        """
        self._require_loops("double_buffer")
        legality.check_own_storage(self, "double_buffer")
        if self.op.reduction is not None:
            self._refuse("double_buffer", "it is a reduction; pipeline the copies that s.cache_read makes")
        if type(stages) is not int or not 1 <= stages <= _MOST_BUFFERS:
            self._refuse("double_buffer", f"expected from 1 to {_MOST_BUFFERS} stages, not {stages!r}")
        self._buffers = stages

    @recorded
    def store_in(self, output: Tensor) -> None:
        """Store the tensor in the buffer of an output of its shape and type, until that is written.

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
        self._stored_in = output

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
        self._prefetches.append(
            Lookahead(tensor, var, reshaping.checked_size(self, offset, "prefetch", 0), along)
        )

    @recorded
    def stream(self) -> None:
        """Write the tensor with non-temporal stores, which is faster if it is too large for the caches."""
        self._require_loops("stream")
        self._streams = True

    @property
    def _is_fragment(self) -> bool:
        """Whether it is a copy of a factor that a matrix instruction's own loads stand in for."""
        if self._scope not in legality.FACTOR_SCOPES or self._attached or self.op.reduction is not None:
            return False
        marks = [reader._tensorized for reader in self._schedule._readers(self)]
        return all(mark and isinstance(mark.intrinsic, MatrixInstruction) for mark in marks)

    def _refuse(self, primitive: str, reason: str) -> NoReturn:
        raise ScheduleError(located(f"cannot {primitive} {self.origin_op.name!r}: {reason}"))

    def _require_loops(self, primitive: str, inlined_too: bool = False) -> None:
        if not isinstance(self.op, LoopOp):
            self._refuse(
                primitive, "it is an input, and has no loops; use s.cache_read to make a copy that has"
            )
        if isinstance(self.op, ExternOp) and not inlined_too:
            self._refuse(primitive, "it calls outside code, and has no loops; schedule the stages around it")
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
            f"{name} is not one of its loops, which are {listed(self._leaves)}. Use the axes of "
            "s[tensor].op, or after a split or a fuse the ones that it returned",
        )

    def _place(self, stage: Any, axis: Any, primitive: str) -> Place:
        self._require_loops(primitive, inlined_too=True)
        if not isinstance(stage, Stage) or stage._schedule is not self._schedule:
            self._refuse(primitive, f"expected a stage of this schedule, s[tensor], not {stage!r}")
        stage._position(axis, f"{primitive} a loop of")
        return Place(stage, axis)

    def _move(self, at: Place | None = None, fused: Place | None = None, inlined: bool = False) -> None:
        if old := self._at or self._with:
            del old.stage._attached[self]
        self._at, self._with, self._inlined = at, fused, inlined
        if new := at or fused:
            new.stage._attached[self] = None

    def _space(self) -> IterationSpace:
        return IterationSpace(self.op, tuple(self._leaves), tuple(self._relations), tuple(self._units))
