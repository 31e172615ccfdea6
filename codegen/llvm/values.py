"""Emit expressions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tedsl.codegen.llvm import avx512, memory
from tedsl.codegen.llvm.arithmetic import emit_operation
from tedsl.codegen.llvm.builder import Builder, literal, register_type
from tedsl.codegen.llvm.comparisons import is_plain, narrowed
from tedsl.codegen.llvm.halves import from_memory
from tedsl.ir import fold
from tedsl.ir.dtypes import byte_size
from tedsl.ir.expr import TRUE, Address, Const, Expr, Has, Lanes, Load, Select, Var
from tedsl.ir.facts import Facts
from tedsl.ir.polynomial import linear_in
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import Buffer


class Values:
    """The registers that hold the expressions emitted so far, and the pointers to buffers."""

    def __init__(
        self,
        builder: Builder,
        variables: Mapping[Expr, str],
        pointers: Mapping[Buffer, str],
        written: set[Buffer],
    ) -> None:
        self.builder = builder
        self.pointers = dict(pointers)
        self.written = written
        self.known: dict[Expr, str] = dict(variables)
        self.splats: dict[tuple[str, str, int], str] = {}
        self.volatile: set[Expr] = set()
        """Known values that depend on a buffer that the function writes."""
        self.counters: set[Expr] = set()
        """The loop variables for which ``counts_in_32_bits`` holds."""
        self._learnt: list[Expr] = []
        """What has become known in the innermost scope."""
        self._facts: dict[Buffer, Facts] = {}
        self._offsets: dict[tuple[Buffer, tuple[Expr, ...]], tuple[Expr, Expr] | Expr] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget, at the end, what was emitted in a block that may not run."""
        self.forget_memory()
        outer, splats, self._learnt = self._learnt, len(self.splats), []
        yield
        self.forget_memory()
        for node in self._learnt:
            self.known.pop(node, None)
        while len(self.splats) > splats:
            self.splats.popitem()
        self._learnt = outer

    def bind(self, variable: Var, register: str) -> None:
        """Give ``variable`` a value. A peeled iteration binds the names of its loop's body once more."""
        if variable in self.known:
            for node in [node for node in self.known if variable in node.free]:
                del self.known[node]
                self.volatile.discard(node)
        self.known[variable] = register
        self._learnt.append(variable)

    def afresh(self, changed: Mapping[Var, str]) -> Values:
        """Return values that know only the variables, some of which are in other registers."""
        variables = {each: value for each, value in self.known.items() if isinstance(each, Var)}
        other = Values(self.builder, {**variables, **changed}, {}, self.written)  # type: ignore[dict-item]
        other.pointers, other.counters = self.pointers, self.counters
        return other

    def forget_memory(self) -> None:
        for node in self.volatile:
            del self.known[node]
        self.volatile.clear()

    def of(self, root: Expr, lanes: int | None = None) -> str:
        """Emit ``root``, and return its register, broadcast if ``lanes`` asks for that."""
        known = self.known
        if type(root) is Const:
            return literal(root.value, root.dtype, lanes or 1)
        pending = [root]
        while pending:
            node = pending[-1]
            if node in known:
                pending.pop()
                continue
            parts = self._parts(node)
            if waiting := [part for part in parts if part not in known and type(part) is not Const]:
                pending += waiting
                continue
            known[node] = self._emit(node, parts)
            self._learnt.append(node)
            if node.has & Has.READ and (
                not self.volatile.isdisjoint(parts) or (type(node) is Load and node.buffer in self.written)
            ):
                self.volatile.add(node)
        if lanes is None or lanes == root.lanes:
            return known[root]
        key = known[root], root.dtype, lanes  # A literal's text does not tell its type.
        if key not in self.splats:
            self.splats[key] = self.builder.splat(register_type(root.dtype), lanes, known[root])
        return self.splats[key]

    def _parts(self, node: Expr) -> tuple[Expr, ...]:
        """Return what must be in registers to emit ``node``."""
        if type(node) is Load:
            offset = self.offset(node.buffer, node.indices)
            return (*(offset if isinstance(offset, tuple) else (offset,)), node.mask)
        if node.lanes > 1 and (narrow := narrowed(node, self.counters)) is not None:
            return (narrow,)
        return node.operands

    def _emit(self, node: Expr, parts: tuple[Expr, ...]) -> str:
        match node:
            case Load(buffer, indices, mask):
                stored = memory.load(self.builder, self.access(buffer, indices, mask, node.lanes))
                return from_memory(self.builder, buffer.dtype, node.lanes, stored)
            case Lanes(count):
                return "<" + ", ".join(f"i64 {lane}" for lane in range(count)) + ">"
            case Address(buffer):
                address = self.builder.value(f"ptrtoint ptr {self.pointers[buffer]} to i64")
                return self.builder.value(f"lshr i64 {address}, {byte_size(buffer.dtype).bit_length() - 1}")
            case Select(condition, then, Load() as kept) if self._masks_a_sum(condition, kept):
                return avx512.select_by_mask(
                    self.builder,
                    node.dtype,
                    node.lanes,
                    self.of(condition),
                    self.of(then, node.lanes),
                    self.of(kept),
                )
            case Select(condition, then, otherwise):
                operands = [self.of(condition), self.of(then, node.lanes), self.of(otherwise, node.lanes)]
            case _ if parts is not node.operands:
                return self.of(parts[0])
            case _:
                operands = [self.of(operand, node.lanes) for operand in parts]
        return emit_operation(self.builder, node, operands)

    def _masks_a_sum(self, condition: Expr, kept: Load) -> bool:
        """Whether one test decides if a whole register of accumulators is updated."""
        is_scalar = (
            condition.lanes == 1 and kept.lanes * byte_size(kept.dtype) == 64 and kept.buffer.scope == "local"
        )
        return (
            is_scalar and kept.dtype in ("float32", "float64") and "avx512f" in self.builder.target.features
        )

    def offset(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, Expr] | Expr:
        """Return the stride between lanes and the first lane's offset; failing that, every lane's."""
        if (buffer, indices) not in self._offsets:
            # Nothing accesses an empty buffer, and knowing so lets a fused index become flat again.
            if buffer not in self._facts:
                self._facts[buffer] = Facts().assuming(fold.conjunction(e > 0 for e in buffer.shape))
            flat = simplify(buffer.offset(indices), self._facts[buffer])
            linear = linear_in(flat, Lanes(flat.lanes)) if flat.lanes > 1 else (fold.index(0), flat)
            self._offsets[buffer, indices] = flat if linear is None else linear
        return self._offsets[buffer, indices]

    def access(self, buffer: Buffer, indices: tuple[Expr, ...], mask: Expr, lanes: int) -> memory.Access:
        offset = self.offset(buffer, indices)
        pointer, stride, steps = self.pointers[buffer], None, None
        if isinstance(offset, tuple):
            pointer = memory.element_pointer(self.builder, buffer.dtype, pointer, self.of(offset[1]))
            if isinstance(offset[0], Const):
                stride = offset[0].value
            else:
                steps = self.of(offset[0] * Lanes(lanes))
        else:
            steps = self.of(offset)
        active = None if mask is TRUE else self.of(mask, lanes)
        return memory.Access(buffer.dtype, lanes, pointer, stride, steps, active, is_plain(mask))
