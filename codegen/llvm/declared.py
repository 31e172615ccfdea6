"""Call the functions of users' intrinsics and externs, and link in their definitions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tedsl.codegen.llvm.builder import register_type
from tedsl.codegen.llvm.values import Values
from tedsl.errors import ScheduleError, located
from tedsl.interrupts import uninterrupted
from tedsl.ir.expr import TRUE, Load
from tedsl.ir.foreign import Foreign
from tedsl.ir.stmt import Instruction


def emit_call(values: Values, callee: Foreign, instruction: Instruction) -> None:
    arguments = [
        values.access(each.buffer, each.indices, TRUE, 1).pointer
        if isinstance(each, Load)
        else values.of(each)
        for each in instruction.operands
    ]
    values.builder.call("void", callee.symbol, *zip(_parameters(instruction), arguments, strict=True))
    values.forget_memory()


def _parameters(instruction: Instruction) -> tuple[str, ...]:
    return tuple("ptr" if isinstance(x, Load) else register_type(x.dtype) for x in instruction.operands)


def with_definitions(text: str, instructions: Sequence[Instruction]) -> str:
    """Return the module ``text``, with the sources of the functions that it calls."""
    defined = {
        (each.callee.symbol, _parameters(each)): (each.callee, _parameters(each))
        for each in instructions
        if each.callee and each.callee.source is not None
    }
    return _linked(text, defined.values()) if defined else text


@uninterrupted()
def _linked(text: str, callees: Iterable[tuple[Foreign, Sequence[str]]]) -> str:
    import llvmlite.binding as llvm

    from tedsl.codegen.llvm.compile import LLVM_LOCK

    with LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        for each, parameters in callees:
            wanted = f"void ({', '.join(parameters)})"
            try:
                other = llvm.parse_assembly(each.source, context)
            except RuntimeError as error:
                raise ScheduleError(located(f"the source of {each.name} is no LLVM IR: {error}")) from None
            with other:
                try:
                    other.verify()
                except RuntimeError as error:
                    raise ScheduleError(located(f"the source of {each.name} is invalid: {error}")) from None
                own = {function.name: function for function in other.functions if not function.is_declaration}
                if each.name not in own or str(own[each.name].global_value_type) != wanted:
                    raise ScheduleError(located(f"the source must define @{each.name}, of type {wanted}"))
                for value in (*own.values(), *(x for x in other.global_variables if not x.is_declaration)):
                    value.linkage = "internal"
                own[each.name].name, own[each.name].linkage = each.symbol, "external"
                module.link_in(other, preserve=True)
            module.get_function(each.symbol).linkage = "internal"
        # The compiler adds the target's own.
        return "".join(
            line for line in str(module).splitlines(keepends=True) if not line.startswith("target ")
        )
