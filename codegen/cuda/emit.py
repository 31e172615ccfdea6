"""From the loop IR to CUDA C, and the launches that run it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from tedsl.codegen.cuda.kernel_text import KernelText, parameter_type
from tedsl.codegen.cuda.launches import BLOCK_TAGS, CLUSTER_TAG, THREAD_TAGS, is_kernel, thread_nest
from tedsl.codegen.cuda.operators import Operators
from tedsl.codegen.cuda.passes import LATE_PASSES
from tedsl.codegen.cuda.prelude import MEMORY_TYPES, CudaNames, prelude
from tedsl.codegen.cuda.program import (
    ALIGNMENT,
    DYNAMIC_SHARED,
    MAX_BLOCK,
    MAX_GRID,
    Argument,
    DeviceProgram,
    Launch,
    Loop,
    Workspace,
)
from tedsl.codegen.cuda.shared_memory import SharedPlan, plan_shared
from tedsl.codegen.cuda.terms import INT, Term
from tedsl.codegen.lower import Observer, run_passes
from tedsl.codegen.signature import Interface
from tedsl.codegen.storage import share_slots, size_in_bytes
from tedsl.errors import VerificationError
from tedsl.ir import fold
from tedsl.ir.expr import ONE, TRUE, ZERO, Const, Expr, Var
from tedsl.ir.names import Names
from tedsl.ir.simplify import simplify
from tedsl.ir.stmt import (
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    If,
    Stmt,
    Store,
    map_expressions,
    map_statements,
    statements,
)
from tedsl.ir.walk import substitute_all
from tedsl.target import Target

_LIMITS = dict(zip((*BLOCK_TAGS, *THREAD_TAGS), (*MAX_GRID, *MAX_BLOCK), strict=True))


def emit(function: Function, target: Target, observe: Observer | None = None) -> DeviceProgram:
    """Translate what ``lower`` returns. ``observe`` sees the function after each remaining pass."""
    interface = Interface(function)
    function = run_passes(function, target, LATE_PASSES, observe)
    return _Program(function, interface, target).finished()


class _Program:
    def __init__(self, function: Function, interface: Interface, target: Target) -> None:
        self.function, self.interface, self.target = function, interface, target
        self.body = map_statements(function.body, _allocate_on_host)
        self.slots = share_slots(self.body, lambda buffer: buffer.scope == "global")
        self.arguments: dict[Buffer | Var, Argument] = {
            each: Argument("parameter", position) for position, each in enumerate(function.parameters)
        }
        for position, slot in enumerate(self.slots):
            self.arguments |= dict.fromkeys(slot, Argument("workspace", position))
        self.aliased = {buffer for pair in function.overwrites for buffer in pair}
        self.operators, self.names = Operators(), CudaNames()
        self.texts: list[str] = []

    def finished(self) -> DeviceProgram:
        steps = tuple(self._steps(self.body, TRUE))
        names = Names(each.name for each in self.function.parameters)
        workspace = tuple(
            Workspace(
                names.fresh(slot[0].name),
                slot[0].dtype,
                self.interface.size(simplify(functools.reduce(fold.maximum, map(size_in_bytes, slot)))),
            )
            for slot in self.slots
        )
        source = "\n\n".join((*prelude(self.operators.used), *self.texts)) + "\n"
        return DeviceProgram(self.interface.signature, source, steps, workspace)

    def _steps(self, body: Body, condition: Expr) -> Iterator[Launch | Loop]:
        for statement in body:
            match statement:
                case For() if is_kernel(statement):
                    yield self._launch(statement, condition)
                case For(variable, begin, end, inner):
                    counter, sizes = Var(variable.name), self.interface.sizes
                    shift = functools.partial(substitute_all, values={variable: begin + counter})
                    extent = self.interface.size(simplify(end - begin))
                    sizes[counter] = len(sizes)
                    yield Loop(extent, tuple(self._steps(map_expressions(inner, shift), condition)))
                    del sizes[counter]
                case If(test, inner, otherwise):
                    yield from self._steps(inner, condition & test)
                    yield from self._steps(otherwise, condition & ~test)
                case Store(buffer):
                    raise VerificationError(f"{buffer.name!r} would be computed on the host; bind a loop")

    def _launch(self, kernel: For, condition: Expr) -> Launch:
        loops, body = thread_nest(kernel)
        extents = {tag: loops[tag].end if tag in loops else ONE for tag in (*_LIMITS, CLUSTER_TAG)}
        cluster, plan = int(extents[CLUSTER_TAG]), plan_shared(kernel, self.target)
        text = KernelText(body, self.interface, self.operators)
        for parameter in self.function.parameters:
            text.name(parameter)  # The user's own names go first.
        _declare_shared(text, plan)
        for tag, loop in loops.items():
            _declare_index(text, tag, loop, cluster)
        text.body(body)

        order = {each: position for position, each in enumerate((*self.arguments, *self.interface.sizes))}
        needed = sorted(text.needed, key=order.__getitem__)
        written = {each.buffer for each in statements(body) if isinstance(each, Store)}
        parameters = [self._declaration(each, text.name(each), each in written) for each in needed]
        arguments = [self._argument(each) for each in needed]
        if text.error_slot:
            parameters.append(f"long long* {text.error_slot}")
            arguments.append(Argument("error"))

        name = self.names.fresh(f"{kernel.origin.name[:32] if kernel.origin else ''}.kernel")
        threads = simplify(fold.product(extents[tag] for tag in THREAD_TAGS))
        heading = 'extern "C" __global__ void'
        heading += f" __launch_bounds__({threads.value})" if isinstance(threads, Const) else ""
        heading += f" __cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
        listed = ",".join(f"\n    {each}" for each in parameters)
        self.texts.append("\n".join((f"{heading} {name}({listed}) {{", *text.lines, "}")))

        extents["blockIdx.x"] = fold.select(condition, extents["blockIdx.x"] * cluster, ZERO)
        x, y, z, width, height, depth = (self.interface.size(extents[tag]) for tag in _LIMITS)
        shared = self.interface.size(plan.dynamic_bytes)
        return Launch(name, (x, y, z), (width, height, depth), tuple(arguments), shared, (cluster, 1, 1))

    def _argument(self, item: Buffer | Var) -> Argument:
        if isinstance(item, Var) and item in self.interface.sizes:
            return Argument("size", self.interface.size(item))
        return self.arguments[item]

    def _declaration(self, item: Buffer | Var, name: str, written: bool) -> str:
        if isinstance(item, Var):
            return f"{parameter_type(item)} {name}"
        pointer = f"{'' if written else 'const '}{MEMORY_TYPES[item.dtype]}*"
        return f"{pointer} {name}" if item in self.aliased else f"{pointer} __restrict__ {name}"


def _allocate_on_host(statement: Stmt) -> Body | None:
    """Move the global buffers of a launch before it. Its threads keep no common time, so none can be reused."""
    if not isinstance(statement, For) or not is_kernel(statement):
        return None

    def is_global(each: Stmt) -> bool:
        return isinstance(each, Allocate) and each.buffer.scope == "global"

    rest = map_statements(statement.body, lambda each: () if is_global(each) else None)
    return (*filter(is_global, statements(statement.body)), replace(statement, body=rest))


def _declare_shared(text: KernelText, plan: SharedPlan) -> None:
    for buffer in plan.static:
        text.line(f"__shared__ {text.declaration(buffer)}")
    if plan.dynamic:
        text.line(f"extern __shared__ __align__({ALIGNMENT}) unsigned char {DYNAMIC_SHARED}[];")
    for buffer, offset in plan.dynamic.items():
        pointer = f"{MEMORY_TYPES[buffer.dtype]}*"
        text.line(
            f"{pointer} {text.name(buffer)} = ({pointer})({DYNAMIC_SHARED} + {text.term(offset).text});"
        )


def _declare_index(text: KernelText, tag: str, loop: For, cluster: int) -> None:
    text.facts = text.facts.within(loop.variable, ZERO, loop.end)
    if loop.end is ONE:
        text.known[loop.variable] = text.term(ZERO)
        return
    value = "__clusterRelativeBlockRank()" if tag == CLUSTER_TAG else tag
    value += f" / {cluster}" if tag == "blockIdx.x" and cluster > 1 else ""
    count = loop.end.value if isinstance(loop.end, Const) else _LIMITS[tag]
    text.define(loop.variable, text.name(loop.variable), Term(value, INT, low=0, high=min(count, 2**31) - 1))
