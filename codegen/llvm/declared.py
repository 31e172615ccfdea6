"""Call the functions of users' intrinsics, and link in their definitions."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.codegen.llvm.values import Values
from tedsl.errors import ScheduleError, located
from tedsl.interrupts import uninterrupted
from tedsl.ir.expr import TRUE, Load
from tedsl.ir.stmt import Instruction
from tedsl.schedules.declared import DeclaredIntrinsic
from tedsl.schedules.intrinsics import INTRINSICS


def declared_for(instruction: Instruction) -> DeclaredIntrinsic | None:
    found = INTRINSICS.get(instruction.function)
    return found if isinstance(found, DeclaredIntrinsic) else None


def emit_call(values: Values, intrinsic: DeclaredIntrinsic, instruction: Instruction) -> None:
    arguments = [
        values.access(each.buffer, each.indices, TRUE, 1).pointer
        if isinstance(each, Load)
        else values.of(each)
        for each in instruction.operands
    ]
    # A source's function gets a name of its own, which neither the kernel nor another source can have.
    symbol = intrinsic.function if intrinsic.source is None else intrinsic.name
    values.builder.call("void", symbol, *zip(intrinsic.parameters, arguments, strict=True))
    values.forget_memory()


def with_definitions(text: str, instructions: Sequence[Instruction]) -> str:
    """Return the module ``text``, with the sources of the functions that it calls."""
    defined = [
        each for each in dict.fromkeys(map(declared_for, instructions)) if each and each.source is not None
    ]
    return _linked(text, defined) if defined else text


@uninterrupted()
def _linked(text: str, intrinsics: Sequence[DeclaredIntrinsic]) -> str:
    import llvmlite.binding as llvm

    from tedsl.codegen.llvm.compile import LLVM_LOCK

    with LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        for each in intrinsics:
            wanted = f"void ({', '.join(each.parameters)})"
            try:
                other = llvm.parse_assembly(each.source, context)
            except RuntimeError as error:
                raise ScheduleError(
                    located(f"the source of {each.function} is no LLVM IR: {error}")
                ) from None
            with other:
                try:
                    other.verify()
                except RuntimeError as error:
                    raise ScheduleError(
                        located(f"the source of {each.function} is invalid: {error}")
                    ) from None
                own = {function.name: function for function in other.functions if not function.is_declaration}
                if each.function not in own or str(own[each.function].global_value_type) != wanted:
                    raise ScheduleError(located(f"the source must define @{each.function}, of type {wanted}"))
                for value in (*own.values(), *(x for x in other.global_variables if not x.is_declaration)):
                    value.linkage = "internal"
                own[each.function].name, own[each.function].linkage = each.name, "external"
                module.link_in(other, preserve=True)
            module.get_function(each.name).linkage = "internal"
        # The compiler adds the target's own.
        return "".join(
            line for line in str(module).splitlines(keepends=True) if not line.startswith("target ")
        )
