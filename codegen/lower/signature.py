"""Describe a lowered function to its callers, as plain data."""

from __future__ import annotations

from tedsl.errors import ShapeError, located
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import Binary, Call, Cast, Const, Expr, Role, Select, Site, Var
from tedsl.ir.polynomial import linear_in
from tedsl.ir.signature import SIZE_OPERATORS, CheckSite, Parameter, Requirement, Signature, Size
from tedsl.ir.stmt import Buffer, Function, Report, statements


def given_size(extent: Expr) -> Var | None:
    """Return the size that a call can work out from an extent such as ``m`` or ``8 * m + 1``."""
    if len(extent.free) != 1 or (variable := next(iter(extent.free))).role is not Role.SIZE:
        return None
    linear = linear_in(extent, variable)
    return variable if linear and isinstance(linear[0], Const) and linear[0].value > 0 else None


class Interface:
    """A function's signature, with the numbers that it gives to sizes and to check sites."""

    def __init__(self, function: Function) -> None:
        self.sizes: dict[Var, int] = {}
        for parameter in function.parameters:
            for extent in parameter.shape if isinstance(parameter, Buffer) else (parameter,):
                if isinstance(extent, Var) and extent.role is Role.SIZE:
                    self.sizes.setdefault(extent, len(self.sizes))
        # These come last, since a C caller passes the sizes in their order.
        for parameter in function.parameters:
            for extent in parameter.shape if isinstance(parameter, Buffer) else ():
                if (size := given_size(extent)) is not None:
                    self.sizes.setdefault(size, len(self.sizes))
        self.sites: dict[tuple[Site, int], int] = {}
        for statement in statements(function.body):
            if isinstance(statement, Report):
                self.sites.setdefault((statement.site, len(statement.position)), len(self.sites))
        self.signature = Signature(
            function.name,
            tuple(self._parameter(parameter, function) for parameter in function.parameters),
            tuple(size.name for size in self.sizes),
            tuple(
                Requirement(
                    self.size(condition),
                    error,
                    located(message, origin.location) if origin.location else message,
                )
                for condition, message, origin, error in function.preconditions
            ),
            tuple(
                CheckSite(
                    site.tensor, site.axis, site.holder, rank, str(site.location or ""), site.requirement
                )
                for site, rank in self.sites
            ),
        )

    def site_number(self, report: Report) -> int:
        return self.sites[report.site, len(report.position)]

    def _parameter(self, parameter: Buffer | Var, function: Function) -> Parameter:
        if isinstance(parameter, Var):
            if parameter.role is Role.SIZE:
                return Parameter(parameter.name, "size", parameter.dtype, (self.size(parameter),))
            return Parameter(parameter.name, "scalar", parameter.dtype)
        shape = tuple(map(self.size, parameter.shape))
        if parameter not in function.outputs:
            return Parameter(parameter.name, "input", parameter.dtype, shape)
        donor = dict(function.overwrites).get(parameter)
        position = next((k for k, other in enumerate(function.parameters) if other is donor), None)
        return Parameter(parameter.name, "output", parameter.dtype, shape, position)

    def size(self, value: Expr) -> Size:
        """Return an expression of the sizes in the form that ``evaluate_size`` takes."""
        match value:
            case Const(number):
                return int(number)
            case Var() if value in self.sizes:
                return ("size", self.sizes[value])
            case Binary("&" | "|" as operator, left, right) if value.dtype == BOOL:
                return ("and" if operator == "&" else "or", self.size(left), self.size(right))
            case Binary(operator, left, right) if operator in SIZE_OPERATORS:
                return (operator, self.size(left), self.size(right))
            case Call("not", (operand,)) if value.dtype == BOOL:
                return ("not", self.size(operand))
            case Call("negate", (operand,)):
                return ("-", 0, self.size(operand))
            case Call("abs", (operand,)):
                return ("max", self.size(operand), ("-", 0, self.size(operand)))
            case Cast(_, operand) if operand.dtype == BOOL:
                return self.size(operand)
            case Select():
                return ("select", *map(self.size, value.operands))
        raise ShapeError(
            f"an extent may use sizes with + - * // % min max and if_then_else, but not `{value}`"
        )
