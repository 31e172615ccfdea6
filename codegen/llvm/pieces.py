"""Cut a long body into functions, since LLVM's time grows with the square of the loops in one."""

from __future__ import annotations

from tedsl.ir.expr import Var
from tedsl.ir.stmt import Body, Combine, For, Let, Report, expressions, statements

_MOST_LOOPS = 64


def cut_into_pieces(body: Body) -> list[Body]:
    """Return consecutive parts that share no named value. A body that may stop early stays whole."""
    contents = [list(statements((statement,))) for statement in body]
    if sum(isinstance(each, For) for inner in contents for each in inner) <= _MOST_LOOPS:
        return [body]
    last_use: dict[Var, int] = {}
    for position, inner in enumerate(contents):
        for statement in inner:
            if isinstance(statement, Report) and statement.stops:
                return [body]
            for value in expressions(statement):
                last_use |= dict.fromkeys(value.free, position)
    pieces: list[Body] = []
    start = loops = needed_until = 0
    for position, statement in enumerate(body):
        if loops >= _MOST_LOOPS and needed_until < position:
            pieces.append(body[start:position])
            start, loops = position, 0
        loops += sum(isinstance(each, For) for each in contents[position])
        match statement:
            case Let(variable):
                needed_until = max(needed_until, last_use.get(variable, 0))
            case Combine(_, results):
                needed_until = max(needed_until, *(last_use.get(result, 0) for result in results))
    return [*pieces, body[start:]]
