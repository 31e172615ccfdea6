"""Emit statements."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.codegen.llvm import copies, memory
from tedsl.codegen.llvm.builder import register_type, vector_of
from tedsl.codegen.llvm.comparisons import counts_in_32_bits
from tedsl.codegen.llvm.declared import emit_call
from tedsl.codegen.llvm.halves import to_memory
from tedsl.codegen.llvm.matrix_units import emit_instruction
from tedsl.codegen.llvm.values import Values
from tedsl.codegen.lower.signature import Interface
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import ONE, TRUE, Address, Binary, Const, Expr, Load, Var
from tedsl.ir.names import Names
from tedsl.ir.polynomial import Polynomial, add, linear_in, to_polynomial
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Combine,
    For,
    If,
    Instruction,
    Let,
    LoopKind,
    Origin,
    Prefetch,
    Report,
    Stmt,
    Store,
)
from tedsl.ir.walk import combine, loads

_LEAST_STREAMED = 16
"""Bytes: the narrowest vector with a non-temporal store, and the alignment of most allocators."""
_MOST_FORKS = 8
"""Past this many regions, their addresses no longer fit in registers."""


def _forks(body: Body) -> int:
    match body:
        case (If(_, then, otherwise),) if otherwise:
            return 1 + _forks(then) + _forks(otherwise)
    return 0


class Statements:
    """Writes the body of one LLVM function. ``parallel`` emits a loop that threads share."""

    def __init__(self, values: Values, interface: Interface, parallel: Callable[[For, Values], None]) -> None:
        self.values, self.builder, self.interface, self.parallel = values, values.builder, interface, parallel
        self.streams = False
        self.counters: dict[Var, str] = {}
        """The register of each loop that is open."""
        self.origin: Origin | None = None

    def body(self, body: Body) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, statement: Stmt) -> None:
        values = self.values
        if isinstance(statement, For | Store | Combine) and statement.origin not in (None, self.origin):
            assert statement.origin
            self.origin = origin = statement.origin
            self.builder.effect(f"; stage {origin.stage}: {Names().fresh(origin.name)}")
        # AVX-512 compares into masks, which need no packing.
        if isinstance(statement, For) and "avx512f" not in self.builder.target.features:
            values.counters.discard(statement.variable)
            if counts_in_32_bits(statement):
                values.counters.add(statement.variable)
        match statement:
            case For(kind=LoopKind.PARALLEL):
                self.parallel(statement, values)
                values.forget_memory()
            case For(variable, Const(begin), Const(end), body, LoopKind.UNROLLED):
                if not (copies.permute(values, statement) or self.interleaved_store(statement, end - begin)):
                    for position in range(begin, end):
                        with values.scope():
                            values.bind(variable, str(position))
                            self.body(body)
            case For(variable, begin, end, body):
                self.loop(variable, values.of(begin), values.of(end), body)
            case If() if _forks((statement,)) > _MOST_FORKS:
                self.many_ways(statement)
            case If(condition, body, otherwise):
                self.branch(values.of(condition), lambda: self.body(body), lambda: self.body(otherwise))
            case Store():
                self.store(statement)
            case Let(variable, value):
                self.values.bind(variable, values.of(value, variable.lanes))
            case Combine():
                self.combine(statement)
            case Report():
                self.report(statement)
            case Prefetch(buffer, indices):
                pointer = values.access(buffer, indices, TRUE, 1).pointer
                # For reading, into the second-level cache, as data.
                self.builder.call(
                    "void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")
                )
            case Instruction() if statement.callee:
                emit_call(values, statement.callee, statement)
            case Instruction():
                emit_instruction(values, statement)
            case Allocate():
                pass

    def loop(self, variable: Var, begin: str, end: str, body: Body) -> None:
        builder, name = self.builder, Names().fresh(variable.name)
        head, done, counter = builder.fresh(f"for_{name}"), builder.fresh("done"), "%" + builder.fresh(name)
        entered = builder.value(f"icmp slt i64 {begin}, {end}")
        builder.effect(f"br i1 {entered}, label %{head}, label %{done}")
        first = builder.block
        builder.start(head)
        phi = len(builder.lines)
        builder.effect("")
        self.counters[variable] = counter
        with self.values.scope():
            self.values.bind(variable, counter)
            self.body(body)
        del self.counters[variable]
        following = builder.value(f"add nsw i64 {counter}, 1")
        again = builder.value(f"icmp slt i64 {following}, {end}")
        builder.effect(f"br i1 {again}, label %{head}, label %{done}")
        builder.lines[phi] = f"  {counter} = phi i64 [{begin}, %{first}], [{following}, %{builder.block}]"
        builder.start(done)

    def many_ways(self, tree: If) -> None:
        """Emit the branches among many regions. Each gets the loops' counters through memory.

        If LLVM saw where they came from, it would advance the addresses of every region in every iteration.
        """
        builder, values = self.builder, self.values
        slots = {variable: "%" + builder.fresh("counter") for variable in self.counters}
        for variable, slot in slots.items():
            builder.prologue.append(f"  {slot} = alloca i64, align 8")
            builder.effect(f"store i64 {self.counters[variable]}, ptr {slot}")

        def emit(body: Body) -> None:
            match body:
                case (If(condition, then, otherwise),) if otherwise:
                    self.branch(values.of(condition), lambda: emit(then), lambda: emit(otherwise))
                case _:
                    fetched = {each: builder.value(f"load volatile i64, ptr {slots[each]}") for each in slots}
                    self.values = values.afresh(fetched)
                    self.body(body)
                    self.values = values

        emit((tree,))

    def branch(
        self, condition: str, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        builder = self.builder
        labels, done = (builder.fresh("then"), builder.fresh("else")), builder.fresh("join")
        builder.effect(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, emit in zip(labels, (then, otherwise), strict=True):
            builder.start(label)
            with self.values.scope():
                emit()
            builder.effect(f"br label %{done}")
        builder.start(done)

    def store(self, store: Store) -> None:
        values, builder, buffer = self.values, self.builder, store.buffer
        value = store.value
        lanes = max(each.lanes for each in (value, store.mask, *store.indices))
        if store.operator:
            value = fold.binary(store.operator, Load(buffer, store.indices, store.mask), value)
        stored = copies.as_stored(values, value, buffer.dtype, lanes)
        access = values.access(buffer, store.indices, store.mask, lanes)
        if lanes == 1 and access.mask is not None:
            self.branch(access.mask, lambda: memory.store(builder, access, stored))
        elif store.mode == "stream" and access.stride == 1 and access.mask is None:
            self.stream(store, access, stored, values.offset(buffer, store.indices)[1])  # type: ignore[index]
        else:
            memory.store(builder, access, stored)
        values.forget_memory()

    def stream(self, store: Store, access: memory.Access, stored: str, offset: Expr) -> None:
        """Bypass the caches if the address is aligned: by proof, or else by a test."""
        builder, size = self.builder, byte_size(access.dtype)
        whole = min(builder.target.vector_bytes, size * access.lanes)
        if whole < _LEAST_STREAMED or builder.target.machine != "x86_64":
            return memory.store(builder, access, stored)
        self.streams = True
        if _is_multiple(Address(store.buffer) + offset, whole // size):
            return memory.store_past_caches(builder, access, stored, whole)
        address = builder.value(f"ptrtoint ptr {access.pointer} to i64")
        excess = builder.value(f"and i64 {address}, {_LEAST_STREAMED - 1}")
        self.branch(
            builder.value(f"icmp eq i64 {excess}, 0"),
            lambda: memory.store_past_caches(builder, access, stored, _LEAST_STREAMED),
            lambda: memory.store(builder, access, stored),
        )

    def interleaved_store(self, loop: For, count: int) -> bool:
        """Write the columns of a block of short rows, one row a lane, as whole vectors."""
        store = loop.body[0]
        if len(loop.body) > 1 or not isinstance(store, Store) or store.mask is not TRUE or store.operator:
            return False
        values, offset = self.values, self.values.offset(store.buffer, store.indices)
        if (
            not isinstance(offset, tuple)
            or offset[0] is not fold.index(count)
            or not 1 < count <= memory.MOST_INTERLEAVED
        ):
            return False
        linear = linear_in(offset[1], loop.variable)
        if linear is None or linear[0] is not ONE:
            return False
        if any(
            each.buffer is store.buffer and each is not Load(store.buffer, store.indices, TRUE)
            for each in loads((store.value,))
        ):
            return False
        dtype, lanes = store.buffer.dtype, max(index.lanes for index in store.indices)
        columns = []
        for position in range(count):
            with values.scope():
                self.values.bind(loop.variable, str(position))
                columns.append(to_memory(self.builder, dtype, lanes, values.of(store.value, lanes)))
        for position, piece in enumerate(memory.interleave(self.builder, dtype, lanes, columns)):
            start = linear[1] + position * lanes
            pointer = memory.element_pointer(
                self.builder, dtype, values.pointers[store.buffer], values.of(start)
            )
            access = memory.Access(dtype, lanes, pointer, 1, None, None)
            if store.mode == "stream":
                self.stream(store, access, piece, start)
            else:
                memory.store(self.builder, access, piece)
        values.forget_memory()
        return True

    def combine(self, statement: Combine) -> None:
        """Reduce across lanes, by halves."""
        builder, values = self.builder, self.values
        lanes = max(value.lanes for value in statement.values)
        registers = [values.of(value, lanes) for value in statement.values]
        while lanes > 1:
            half = lanes // 2
            sides = [[Var("half", value.dtype, width=half) for value in statement.values] for _ in range(2)]
            for start, side in zip((0, half), sides, strict=True):
                for variable, register in zip(side, registers, strict=True):
                    element = register_type(variable.dtype)
                    if half == 1:
                        part = builder.value(f"extractelement <2 x {element}> {register}, i32 {start}")
                    else:
                        part = builder.shuffle(
                            element, lanes, register, "poison", [*range(start, start + half)]
                        )
                    values.bind(variable, part)
            registers = [values.of(result, half) for result in combine(statement.reducer, *sides)]
            lanes = half
        for result, register in zip(statement.results, registers, strict=True):
            self.values.bind(result, register)

    def report(self, report: Report) -> None:
        builder, values, lanes = self.builder, self.values, report.failed.lanes
        failed = bits = values.of(report.failed)
        if lanes > 1:
            bits = builder.value(f"bitcast {vector_of('i1', lanes)} {failed} to i{lanes}")
            failed = builder.value(f"icmp ne i{lanes} {bits}, 0")

        def word(value: Expr) -> str:
            if value.lanes == 1:
                return values.of(value)
            kind = register_type(value.dtype, value.lanes)
            lane = (
                builder.call(f"i{lanes}", f"llvm.cttz.i{lanes}", (f"i{lanes}", bits), ("i1", "false"))
                if lanes > 1
                else "0"
            )
            return builder.value(f"extractelement {kind} {values.of(value)}, i{lanes} {lane}")

        def write_words() -> None:
            for position, value in enumerate((report.index, report.extent, *report.position), 1):
                pointer = memory.element_pointer(builder, "int64", "%error", position)
                builder.effect(f"store i64 {word(value)}, ptr {pointer}")

        def claim() -> None:
            site = self.interface.site_number(report) + 1
            pair = builder.value(f"cmpxchg ptr %error, i64 0, i64 {site} monotonic monotonic")
            self.branch(builder.value(f"extractvalue {{i64, i1}} {pair}, 1"), write_words)
            if report.stops:
                builder.effect("ret void")
                builder.start(builder.fresh("stopped"))

        self.branch(builder.call("i1", "llvm.expect.i1", ("i1", failed), ("i1", "false")), claim)


def _is_multiple(value: Expr, count: int) -> bool:
    """Whether ``value`` is a multiple of ``count``, as when an aligned loop subtracts its remainder."""
    total: Polynomial = {}
    for monomial, coefficient in to_polynomial(value).items():
        match monomial:
            case (Binary("%", dividend, Const(period)),) if period % count == 0:
                total = add(total, to_polynomial(dividend), coefficient)
            case _:
                total = add(total, {monomial: coefficient})
    return all(coefficient % count == 0 for coefficient in total.values())
