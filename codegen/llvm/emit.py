"""A lowered function as an LLVM module: the entry, the serial body, and a task for each parallel loop.

Each body is a function of its own whose buffers are ``noalias`` arguments, so LLVM may keep values
in registers across stores.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tedsl.codegen.llvm import abi, matrix_units, memory
from tedsl.codegen.llvm.builder import Builder, register_type
from tedsl.codegen.llvm.declared import with_definitions
from tedsl.codegen.llvm.pieces import cut_into_pieces
from tedsl.codegen.llvm.statements import Statements
from tedsl.codegen.llvm.values import Values
from tedsl.codegen.llvm.workspace import ALIGNMENT, Frame, plan_frame
from tedsl.codegen.lower.signature import Interface
from tedsl.codegen.passes.share_storage import buffers_used
from tedsl.ir import fold
from tedsl.ir.dtypes import INDEX, byte_size
from tedsl.ir.expr import TRUE, ZERO, Expr, Load, Var
from tedsl.ir.names import Names
from tedsl.ir.stmt import Buffer, For, Function, Instruction, LoopKind, Store, statements
from tedsl.ir.walk import loads
from tedsl.target import Target

Argument = tuple[str, str]
"""An LLVM type and a value."""

_PAGE = 4096
_RESERVED = ("runtime", "workers", "scratch", "stride", "error", "begin", "end", "entry")


def emit(function: Function, target: Target) -> abi.HostProgram:
    """Translate what the last pass leaves."""
    module = _Module(function, target)
    return abi.HostProgram(module.interface.signature, with_definitions(module.text(), module.instructions))


def _on_stack(builder: Builder, buffer: Buffer, size: int) -> str:
    name = "%" + builder.fresh(Names().fresh(buffer.name))
    builder.prologue.append(f"  {name} = alloca [{size} x i8], align {ALIGNMENT}")
    return name


class _Module:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.interface = Interface(function)
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        everything = list(statements(function.body))
        self.written = {each.buffer for each in everything if isinstance(each, Store)}
        self.instructions = [each for each in everything if isinstance(each, Instruction)]
        self.written |= {load.buffer for each in self.instructions for load in loads(each.operands)}
        self.frame = plan_frame(function.body)
        self.task_frames = {
            loop: plan_frame(loop.body)
            for loop in everything
            if isinstance(loop, For) and loop.kind is LoopKind.PARALLEL
        }
        self._entry()

    def text(self) -> str:
        bits = self.target.vector_bytes * 8
        # On an unaligned stack a spilled vector may straddle two pages, which slows a loop fourfold.
        attributes = (
            f'attributes #0 = {{ nounwind alignstack={bits // 8} "min-legal-vector-width"="{bits}" '
            f'"prefer-vector-width"="{bits}" "no-builtins" "probe-stack"="inline-asm" }}'
        )
        return "\n\n".join([*self.definitions, "\n".join(self.declarations.values()), attributes]) + "\n"

    def _define(self, header: str, builder: Builder) -> None:
        self.definitions.append(
            "\n".join([f"define {header} #0 {{", "entry:", *builder.prologue, *builder.lines, "}"])
        )

    def _runtime(self, builder: Builder, service: int, result: str, *arguments: str) -> str:
        function = builder.value(
            f"load ptr, ptr {memory.element_pointer(builder, 'int64', '%runtime', service)}"
        )
        call = f"call {result} {function}({', '.join(('ptr %runtime', *arguments))})"
        if result == "void":
            builder.effect(call)
            return ""
        return builder.value(call)

    def _entry(self) -> None:
        builder = Builder(self.target, self.declarations)
        variables: dict[Expr, str] = {}
        pointers: dict[Buffer, str] = {}
        for position, parameter in enumerate((*self.function.parameters, *self.interface.sizes)):
            slot = memory.element_pointer(builder, "int64", "%slots", position)
            if isinstance(parameter, Buffer):
                pointers[parameter] = builder.value(f"load ptr, ptr {slot}")
            elif parameter.dtype == "float32":
                variables[parameter] = builder.value(
                    f"fptrunc double {builder.value(f'load double, ptr {slot}')} to float"
                )
            else:
                variables[parameter] = builder.value(f"load {register_type(parameter.dtype)}, ptr {slot}")
        for output, _ in self.function.overwrites:
            del pointers[output]
        values = Values(builder, variables, pointers, self.written)
        self._count(values)
        matrix_units.request_tiles(builder, self.instructions)
        workers = self._runtime(builder, abi.WORKERS, "i32") if self.task_frames else "1"
        workspace, scratch, stride = "null", "null", "0"
        if self.frame.slots or any(frame.slots for frame in self.task_frames.values()):
            workspace, scratch, stride = self._acquire(values, workers)
            values.pointers |= self._carve(values, self.frame, workspace)
        self._run_pieces(values, [("ptr", "%runtime"), ("i32", workers), ("ptr", scratch), ("i64", stride)])
        if workspace != "null":
            self._runtime(builder, abi.RELEASE, "void", f"ptr {workspace}")
        builder.effect(f"ret i32 {abi.OK}")
        self._define(f"i32 @{abi.ENTRY}(ptr %slots, ptr %runtime, ptr %error)", builder)

    def _count(self, values: Values) -> None:
        emitter = Statements(values, self.interface, self._parallel)
        for count, test in self.function.counts:
            total = Buffer(count.name, INDEX, ())
            values.pointers[total] = _on_stack(values.builder, total, byte_size(INDEX))
            self.written.add(total)
            so_far = Load(total, (), TRUE)
            step = Store(total, (), so_far + fold.cast(test, INDEX))
            emitter.body((Store(total, (), ZERO), For(count.axis, ZERO, count.axis.extent, (step,))))
            values.bind(count, values.of(so_far))

    def _run_pieces(self, values: Values, context: list[Argument]) -> None:
        """Call the serial body. A small buffer that only one piece uses lies on that piece's stack."""
        builder, names = values.builder, ["ptr %runtime", "i32 %workers", "ptr %scratch", "i64 %stride"]
        pieces = cut_into_pieces(self.function.body)
        used = [buffers_used(piece) for piece in pieces]
        users = collections.Counter(buffer for each in used for buffer in each)
        arrays = [each for each in self.function.parameters if isinstance(each, Buffer)]
        for buffer, size in self.frame.stack.items():
            if users[buffer] > 1:
                values.pointers[buffer] = _on_stack(builder, buffer, size)
        for number, (piece, own) in enumerate(zip(pieces, used, strict=True)):
            pointers = {each: values.pointers[each] for each in (*arrays, *own) if each in values.pointers}
            stack = {
                each: self.frame.stack[each]
                for each in own
                if each not in pointers and each in self.frame.stack
            }
            write = functools.partial(Statements.body, body=piece)
            self._call_body(f"body{number or ''}", values, pointers, stack, context, names, write)

    def _acquire(self, values: Values, workers: str) -> tuple[str, str, str]:
        """Get the workspace. Return it, where the workers' parts begin, and the size of each part."""
        builder = values.builder
        shared = sum(self.frame.slot_sizes(), fold.index(0))
        private = fold.index(0)
        for frame in self.task_frames.values():
            private = fold.maximum(private, sum(frame.slot_sizes(), fold.index(0)))
        # A page apart, so that one core's prefetcher does not pull in the lines that another writes.
        stride = values.of(fold.select(private > 0, private + _PAGE, 0))
        count = builder.value(f"sext i32 {workers} to i64")
        total = builder.value(
            f"add i64 {values.of(shared + ALIGNMENT)}, {builder.value(f'mul i64 {stride}, {count}')}"
        )
        workspace = self._runtime(builder, abi.ACQUIRE, "ptr", f"i64 {total}")
        builder.effect(
            f"br i1 {builder.value(f'icmp eq ptr {workspace}, null')}, label %refused, label %granted"
        )
        builder.start("refused")
        builder.effect(f"store i64 {total}, ptr {memory.element_pointer(builder, 'int64', '%error', 1)}")
        builder.effect(f"ret i32 {abi.OUT_OF_MEMORY}")
        builder.start("granted")
        return workspace, memory.element_pointer(builder, "uint8", workspace, values.of(shared)), stride

    def _carve(self, values: Values, frame: Frame, start: str) -> dict[Buffer, str]:
        pointers: dict[Buffer, str] = {}
        for slot, size in zip(frame.slots, frame.slot_sizes(), strict=True):
            pointers |= dict.fromkeys(slot, start)
            start = memory.element_pointer(values.builder, "uint8", start, values.of(size))
        return pointers

    def _call_body(
        self,
        name: str,
        caller: Values,
        pointers: Mapping[Buffer, str],
        stack: Mapping[Buffer, int],
        extra: list[Argument],
        extra_names: list[str],
        write: Callable[[Statements], None],
    ) -> None:
        """Define a function that ``write`` fills, and pass it the caller's variables and these buffers."""
        builder, names = Builder(self.target, self.declarations), Names(_RESERVED)
        variables = {each: value for each, value in caller.known.items() if isinstance(each, Var)}
        own_variables: dict[Any, str] = {each: "%" + names.of(each, each.name) for each in variables}
        slots = {
            pointer: "%" + names.fresh(buffer.name) for buffer, pointer in reversed(list(pointers.items()))
        }
        own_pointers = {buffer: slots[pointer] for buffer, pointer in pointers.items()}
        own_pointers |= {buffer: _on_stack(builder, buffer, size) for buffer, size in stack.items()}
        values = Values(builder, own_variables, own_pointers, self.written)
        emitter = Statements(values, self.interface, self._parallel)
        write(emitter)
        if emitter.streams:
            # Non-temporal stores are not ordered with the signal that this thread has finished.
            builder.call("void", "llvm.x86.sse.sfence")
        builder.effect("ret void")
        parameters = [f"{register_type(each.dtype)} {own}" for each, own in own_variables.items()]
        parameters += [f"ptr noalias {own}" for own in slots.values()]
        self._define(
            f"internal void @{name}({', '.join(['ptr %error', *extra_names, *parameters])}) noinline", builder
        )
        arguments = [
            ("ptr", "%error"),
            *extra,
            *((register_type(each.dtype), variables[each]) for each in own_variables),
        ]
        arguments += [("ptr", pointer) for pointer in slots]
        caller.builder.effect(f"call void @{name}({', '.join(map(' '.join, arguments))})")

    def _parallel(self, loop: For, outer: Values) -> None:
        """Pack what the loop needs into a closure, and hand a task to the runtime."""
        name = f"task{len(self.definitions)}_{Names().fresh(loop.origin.name if loop.origin else 'loop')}"
        frame, builder = self.task_frames[loop], outer.builder
        variables = {
            each: value for each, value in outer.known.items() if isinstance(each, Var) and each.lanes == 1
        }
        used = {
            *buffers_used(loop.body),
            *(each for each in self.function.parameters if isinstance(each, Buffer)),
        }
        pointers = {buffer: value for buffer, value in outer.pointers.items() if buffer in used}
        first = outer.of(loop.begin)
        fields: dict[str, str] = {"%error": "ptr", "%scratch": "ptr", "%stride": "i64"}
        fields |= dict.fromkeys(pointers.values(), "ptr")
        fields |= {
            value: register_type(each.dtype) for each, value in variables.items() if value.startswith("%")
        }
        fields |= {first: "i64"} if first.startswith("%") else {}

        closure = "%" + builder.fresh("closure")
        builder.prologue.append(f"  {closure} = alloca [{len(fields)} x i64], align 8")
        task = Builder(self.target, self.declarations)
        unpacked: dict[str, str] = {}
        for position, (value, kind) in enumerate(fields.items()):
            builder.effect(
                f"store {kind} {value}, ptr {memory.element_pointer(builder, 'int64', closure, position)}"
            )
            load = f"load {kind}, ptr {memory.element_pointer(task, 'int64', '%closure', position)}"
            if value == "%error":
                task.effect(f"%error = {load}")
            else:
                unpacked[value] = task.value(load)
        count = builder.value(f"sub i64 {outer.of(loop.end)}, {first}")
        count = builder.call("i64", "llvm.smax.i64", ("i64", count), ("i64", "0"))
        self._runtime(
            builder,
            abi.PARALLEL_FOR,
            "void",
            f"ptr @{name}",
            f"ptr {closure}",
            f"i64 {count}",
            "i32 %workers",
        )

        inner = Values(
            task, {each: unpacked.get(value, value) for each, value in variables.items()}, {}, self.written
        )
        part = task.value(f"mul i64 {task.value('sext i32 %worker to i64')}, {unpacked['%stride']}")
        own = self._carve(inner, frame, memory.element_pointer(task, "uint8", unpacked["%scratch"], part))
        bounds = [
            ("i64", task.value(f"add i64 {edge}, {unpacked.get(first, first)}"))
            for edge in ("%begin", "%end")
        ]
        self._call_body(
            f"{name}_body",
            inner,
            {buffer: unpacked[value] for buffer, value in pointers.items()} | own,
            frame.stack,
            bounds,
            ["i64 %begin", "i64 %end"],
            lambda emitter: emitter.loop(loop.variable, "%begin", "%end", loop.body),
        )
        task.effect("ret void")
        self._define(f"internal void @{name}(ptr %closure, i64 %begin, i64 %end, i32 %worker)", task)
