"""Differentiate a scan with another that runs backwards, and any other reducer as a scan.

The plain gradient carries an adjoint for every state, and computes all else again. Schedules made by hand,
and stored traces, name its stages. With ``saves_residuals`` the gradient leaves out what it can, keeps the
step's small reductions with their adjoints, and flushes adjoints that fade.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tedsl.autodiff.replay import Replay, Step, blank, replaced
from tedsl.autodiff.stages import Frame
from tedsl.autodiff.terms import Term, add_terms
from tedsl.errors import ShapeError, located
from tedsl.ir import fold
from tedsl.ir.dtypes import BOOL, FLOATS, working_dtype
from tedsl.ir.expr import FALSE, ONE, TRUE, ZERO, Axis, Call, Expr, Has, Read
from tedsl.ir.facts import Facts
from tedsl.ir.simplify import simplify
from tedsl.ir.walk import combine, post_order, substitute, substitute_all
from tedsl.lang.compute import define, spatial_axes
from tedsl.lang.declare import as_shape, placeholder
from tedsl.lang.scan import scan_states
from tedsl.lang.tensor import ComputeOp, ScanOp, Tensor

if TYPE_CHECKING:
    from tedsl.autodiff.reverse import Flow, Sweep

_FADING = ("exp", "exp2", "sigmoid", "tanh")
"""The slopes of these shrink an adjoint at every step, until it underflows."""


def as_recurrence(op: ComputeOp) -> tuple[Tensor, ...]:
    """Return the results of a reduction again, from a scan that takes in one value at each step.

    This divides by nothing, so a product that holds zeros has the right gradient at every order.
    """
    reduction = op.reduction
    assert reduction is not None
    reducer, count = reduction.reducer, simplify(fold.product(axis.extent for axis in reduction.axes))
    shape = as_shape((count + 1, *op.shape), op.name)
    states = [placeholder(shape, dtype, f"{op.name}_so_far") for dtype in op.dtypes]
    step, *rest = spatial_axes(shape)
    point: dict[Expr, Expr] = dict(zip(op.axis, rest, strict=True))
    position = step - 1
    for axis in reversed(reduction.axes[1:]):
        point[axis], position = axis.dom.min + position % axis.extent, position // axis.extent
    point[reduction.axes[0]] = reduction.axes[0].dom.min + position
    where, *values = substitute_all(reduction.operands, point)
    before = [Read(state, (step - 1, *rest)) for state in states]
    after = [
        fold.select(step > 0, fold.select(where, new, old), identity)
        for new, old, identity in zip(
            combine(reducer, before, values), before, reducer.identities, strict=True
        )
    ]
    update = define((step, *rest), after, f"{op.name}_step", location=op.location)
    init = define(spatial_axes((1, *op.shape)), reducer.identities, f"{op.name}_start", location=op.location)
    results = scan_states(init.outputs, update.outputs, states, op.name, 0, saves_residuals=False)
    axes = spatial_axes(op.shape)
    last = [Read(result, (count, *axes)) for result in results]
    return define(axes, last, op.name, location=op.location).outputs


def scan_adjoints(sweep: Sweep, op: ScanOp, heads: Mapping[Tensor, Term]) -> Flow:
    """Find the whole adjoint of each step's updates, and then pass it through all the steps at once."""
    begin, dimension = op.scan_axis.dom.min, op.dimension
    backward = None if op.scan_axis.extent is ZERO else _Backward(sweep, op, heads)
    totals = dict(heads) | (backward.totals if backward else {})
    totals = {output: totals[output] for output in op.outputs if output in totals}
    for output, total in totals.items():
        axes = sweep.frame(output).axes
        start = Read(op.init[output.value_index], axes)
        yield from sweep.through([(start, _first(axes[dimension] < begin, total))], axes)
    if backward is None:
        return
    step, saved = backward.step, backward.saved
    first = begin if op.saves_residuals else ZERO
    count = op.scan_axis.extent if op.saves_residuals else backward.end

    def exists(position: Expr) -> Expr:
        return TRUE if op.saves_residuals else position >= begin

    replay = Replay(step, saved, count, lambda s: s + first, exists, cuts=backward.cuts)
    seeds = {}
    for tensor, (frame, term) in backward.adjoints(totals).items():
        axes = sweep.frame(replay.twins[tensor]).axes
        point = replaced(axes, dimension, simplify(axes[dimension] + first))
        seeds[replay.twins[tensor]] = [_first(exists(axes[dimension]), _at(term, frame.axes, point))]
    yield from sweep.run_within(seeds, step.sources, list(saved.values()))


def _first(guard: Expr, term: Term) -> Term:
    return Term(term.value, (), term.support).under(guard, *term.guards)


def _at(term: Term, axes: Sequence[Axis], point: Sequence[Expr]) -> Term:
    return term.substituted(dict(zip(axes, point, strict=True)))


class _Adjoint(NamedTuple):
    """States of the backward scan. ``taken`` says where ``value`` is present, unless it is everywhere.

    It has length 1 on the axes along which that does not change.
    """

    value: Tensor
    taken: Tensor | None

    def term(self, indices: Sequence[Expr]) -> Term:
        if self.taken is None:
            return Term(Read(self.value, tuple(indices)))
        pairs = zip(indices, self.taken.shape, strict=True)
        at = tuple(ZERO if fold.index(extent) is ONE else index for index, extent in pairs)
        return Term(Read(self.value, tuple(indices)), (), Read(self.taken, at))


class _Backward:
    """The scan that runs backwards. Its position ``s`` belongs to the forward step ``last - s``.

    It carries, for each state that the steps read, the adjoint that ``heads`` and later steps give it.
    It also keeps the whole adjoint of each of ``cuts``, the saved tensors that their own step reads, so that
    no reduction between two of them is repeated afterwards. That of step ``t`` is at ``last + 1 - t``.
    """

    def __init__(self, sweep: Sweep, op: ScanOp, heads: Mapping[Tensor, Term]) -> None:
        self.sweep, self.op, self.heads = sweep, op, heads
        self.step = step = Step(op)
        self.begin, self.end = op.scan_axis.dom.min, fold.index(op.shape[op.dimension])
        self.lags = self._lags() if self.end is not ONE else {}
        self.is_plain = not op.saves_residuals
        self.saved = (
            step.saved() if self.lags and not self.is_plain else dict(zip(op.state, op.outputs, strict=True))
        )
        has_init = Facts().proves(self.begin >= fold.minimum(self.end, 1))
        inner = [each for each in self.saved if each.dtype in FLOATS and each.op in step.dimensions]
        self.cuts = [each for each in inner if each in step.used] if has_init else []
        if self.cuts:
            self.lags.setdefault(ONE)
        self.mirrors = {
            state: self._mirror(state)
            for state in op.state
            if state.dtype in FLOATS and (self.is_plain or state in step.used)
        }
        self.totals: dict[Tensor, Term] = {}
        """For each output that the steps read, its adjoint from outside its own step."""
        self._cut_adjoints: dict[Tensor, _Adjoint] = {}
        if self.lags or self.is_plain:
            self._solve()

    def adjoints(self, totals: Mapping[Tensor, Term]) -> dict[Tensor, tuple[Frame, Term]]:
        """Return the whole adjoint of each update and each cut that has one, by forward steps."""
        found = {self.op.update[each.value_index]: (self.sweep.frame(each), totals[each]) for each in totals}
        for tensor, adjoint in self._cut_adjoints.items():
            frame, dimension = self.sweep.frame(tensor), self.op.dimension
            at = replaced(frame.axes, dimension, self.end - frame.axes[dimension])
            found[tensor] = frame, adjoint.term(at)
        return found

    def _lags(self) -> dict[Expr, None]:
        """Return how many steps back the cell reads its floating states."""
        op, states = self.op, {state for state in self.op.state if state.dtype in FLOATS}
        lags: dict[Expr, None] = {}
        for stage in self.step.operations:
            for read in (each for each in stage.reads if each.tensor in states):
                lag = self.step.lag(stage, read)
                if lag.has & (Has.AXIS | Has.READ):
                    message = (
                        f"{op.name!r} has no gradient, because {stage.name!r} reads {read}, which is not a "
                        "fixed number of steps back; carry that value along in another state"
                    )
                    raise ShapeError(located(message, stage.location))
                lags[lag] = None
        return lags

    def _mirrored(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        dimension = self.op.dimension
        return replaced(indices, dimension, simplify(self.end - 1 - indices[dimension]))

    def _mirror(self, state: Tensor) -> Tensor:
        axes = spatial_axes(state.shape)
        return define(axes, (Read(self.saved[state], self._mirrored(axes)),), state.name).output(0)

    def _solve(self) -> None:
        """Start from the adjoints that the heads give, and widen them until the steps add to no other."""
        op, frame = self.op, self.sweep.frame
        outputs = dict(zip(op.state, op.outputs, strict=True))
        own = {
            state: _at(self.heads[output], frame(output).axes, self._mirrored(frame(mirror).axes))
            for state, mirror in self.mirrors.items()
            if (output := outputs[state]) in self.heads
        }
        firsts = {state: self._at_first(own.get(state), mirror) for state, mirror in self.mirrors.items()}
        varying = {state: self._varying(firsts[state], frame(self.mirrors[state])) for state in own}
        if self.is_plain:
            varying = {
                state: frozenset(() if state in own and own[state].presence() is TRUE else range(state.ndim))
                for state in self.mirrors
            }
        replays = {lag: self._replay(lag) for lag in self.lags}
        while True:
            carried = {state: self._declare(state, varying[state]) for state in varying}
            terms = {state: [own[state]] if state in own else [] for state in self.mirrors}
            cut: dict[Tensor, tuple[Frame, Term]] = {}
            for lag, replay in replays.items():
                found = self._pull_back(lag, replay, carried)
                for state, mirror in self.mirrors.items():
                    terms[state] += found.get(mirror, ())
                twins = {each: replay.twins[each] for each in (self.cuts if lag is ONE else ())}
                cut |= {
                    each: (frame(twin), add_terms(found[twin]))
                    for each, twin in twins.items()
                    if twin in found
                }
            sums = {
                state: add_terms(each or [firsts[state]])
                for state, each in terms.items()
                if each or self.is_plain
            }
            wider = {
                state: varying.get(state, frozenset())
                | self._varying(firsts[state], frame(self.mirrors[state]))
                | self._varying(total, frame(self.mirrors[state]))
                for state, total in sums.items()
            }
            if self.is_plain or wider == varying:
                break
            varying = wider
        states: list[tuple[_Adjoint, Frame, Term | None, Term]] = [
            (carried[state], frame(self.mirrors[state]), firsts[state], sums[state]) for state in sums
        ]
        declared = {each: self._declare(each, self._varying(term, at)) for each, (at, term) in cut.items()}
        states += [(declared[each], at, None, term) for each, (at, term) in cut.items()]
        scanned = self._scan(states)
        for state in sums:
            self.totals[outputs[state]] = scanned[carried[state].value].term(
                self._mirrored(frame(outputs[state]).axes)
            )
        self._cut_adjoints = {each: scanned[adjoint.value] for each, adjoint in declared.items()}

    def _at_first(self, term: Term | None, mirror: Tensor) -> Term:
        if term is None:
            return Term(fold.const(0, mirror.dtype), (FALSE,))
        return (
            term
            if self.is_plain
            else term.substituted({self.sweep.frame(mirror).axes[self.op.dimension]: ZERO})
        )

    def _varying(self, term: Term, frame: Frame) -> frozenset[int]:
        """Return the dimensions needed to record where ``term`` is present: none, if it is everywhere."""
        op = self.op
        facts = Facts().over(frame.axes).assuming((frame.axes[op.dimension] >= 1) & (self.end >= 2))
        presence = simplify(term.presence(), facts)
        if presence is TRUE:
            return frozenset()
        used = (k for k, axis in enumerate(frame.axes) if axis in presence.free)
        return frozenset((op.dimension, *op.batch, *used))

    def _declare(self, like: Tensor, varying: frozenset[int]) -> _Adjoint:
        shape = [extent if k in varying else 1 for k, extent in enumerate(like.shape)]
        taken = placeholder(shape, BOOL, f"d_{like.name}_taken") if varying else None
        return _Adjoint(placeholder(like.shape, like.dtype, f"d_{like.name}"), taken)

    def _replay(self, lag: Expr) -> Replay:
        """Return the steps that come ``lag`` after those of the backward scan's positions."""
        last = self.end - 1
        return Replay(
            self.step,
            self.saved,
            self.end,
            lambda s: simplify(last + lag - s),
            lambda s: simplify((s >= lag) & (s <= last + lag - self.begin)),
            earlier=(lag, self.mirrors),
        )

    def _pull_back(
        self, lag: Expr, replay: Replay, carried: Mapping[Tensor, _Adjoint]
    ) -> Mapping[Tensor | Expr, list[Term]]:
        """Return what the mirrored states, and the twins of the cuts, receive from the step ``lag`` later."""
        op, sweep = self.op, self.sweep
        seeds = {}
        for state, update, output in zip(op.state, op.update, op.outputs, strict=True):
            axes = sweep.frame(replay.twins[update]).axes
            position = axes[op.dimension]
            if state in carried:
                term = carried[state].term(replaced(axes, op.dimension, position - lag))
            elif output in self.heads:
                point = replaced(axes, op.dimension, replay.time(position))
                term = _at(self.heads[output], sweep.frame(output).axes, point)
            else:
                continue
            seeds[replay.twins[update]] = [_first(replay.exists(position), term)]
        inputs = [*self.mirrors.values(), *(replay.twins[each] for each in self.cuts if lag is ONE)]
        inner = sweep.inner(inputs, [*self.mirrors.values(), *self.saved.values(), *self.step.sources])
        inner.may_scatter = not self.is_plain
        return inner.run(seeds)

    def _scan(self, adjoints: Sequence[tuple[_Adjoint, Frame, Term | None, Term]]) -> dict[Tensor, _Adjoint]:
        """Given each adjoint's states, frame, first term and later terms, return the results by state."""
        dimension, begin = self.op.dimension, simplify(fold.minimum(self.end, 1))
        nodes = post_order(value for each in self.step.operations for value in each.expressions)
        fades = not self.is_plain and any(
            isinstance(node, Call) and node.function in _FADING for node in nodes
        )
        inits, updates, states = [], [], []
        for part, view in enumerate((Term.dense, Term.presence)):
            for adjoint, frame, first, later in adjoints:
                if (state := adjoint[part]) is None:
                    continue
                states.append(state)
                value = _flushed(view(later)) if fades and state.dtype in FLOATS else view(later)
                updates.append(_tensor(value, frame, state.shape, frame.name))
                shape = replaced(state.shape, dimension, begin)
                if first is None:
                    inits.append(blank(shape, state))
                else:
                    inits.append(_tensor(view(first), frame, shape, f"{frame.name}_last"))
        if not states:
            return {}
        scanned = scan_states(
            inits, updates, states, f"d_{self.op.name}", dimension, saves_residuals=not self.is_plain
        )
        results = dict(zip(states, scanned, strict=True))
        return {
            each.value: _Adjoint(results[each.value], None if each.taken is None else results[each.taken])
            for each, *_ in adjoints
        }


def _flushed(adjoint: Expr) -> Expr:
    """Return 0 for an adjoint that has become subnormal, on which a CPU is many times slower.

    An exact 0 passes through, and so keeps its own slope.
    """
    least = 2.0 ** (-1022 if adjoint.dtype == "float64" else -126)
    size = fold.cast(abs(adjoint), working_dtype(adjoint.dtype))
    return fold.select((size < least) & (adjoint != 0), fold.const(0, adjoint.dtype), adjoint)


def _tensor(value: Expr, frame: Frame, shape: Sequence[int | Expr], name: str) -> Tensor:
    """Return ``value``, which is written in the axes of ``frame``, over the first corner of that frame."""
    axes = spatial_axes(shape, [axis.name for axis in frame.axes])
    value = substitute(value, dict(zip(frame.axes, axes, strict=True)))
    return define(axes, (value,), name, location=frame.location).output(0)
