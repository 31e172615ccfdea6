import math

import numpy as np
import pytest
import torch

import tedsl as te
from tedsl import ops
from tedsl.autodiff.rules import RULES
from tedsl.ir import fold
from tedsl.ir.dtypes import FLOATS
from tedsl.ir.expr import Const
from tedsl.ir.walk import post_order
from tests.autodiff.reference import assert_matches_torch, normal, operations, run

BINARY = ["atan2", "copysign", "fmod", "maximum", "minimum"]
UNARY = sorted(
    {name for name, function in fold.FUNCTIONS.items() if function.arity == 1 and function.derivative}
    - {"negate", "round_to_storage"}
)


class Polygamma(torch.autograd.Function):
    """PyTorch's own trigamma has only nine digits. The order -1 is lgamma."""

    @staticmethod
    def forward(x, n):
        return (
            (-1) ** (n + 1) * math.factorial(n) * torch.special.zeta(n + 1, x)
            if n > 0
            else [torch.digamma, torch.lgamma][n](x)
        )

    @staticmethod
    def setup_context(context, inputs, output):
        context.x, context.n = inputs

    @staticmethod
    def backward(context, g):
        return g * Polygamma.apply(context.x, context.n + 1), None


FROM_ZETA = {"lgamma": lambda x: Polygamma.apply(x, -1), "digamma": lambda x: Polygamma.apply(x, 0)}


def test_every_function_on_floats_has_a_rule():
    assert fold.FUNCTIONS.keys() - {"not", "popcount"} <= RULES.keys()


@pytest.mark.parametrize("name", UNARY)
def test_a_function_and_its_derivative_have_pytorchs_derivatives(name):
    x = np.array([0.1, 0.4, 0.9]) + (name == "acosh")
    ours, theirs = getattr(ops, name), getattr(torch, name, None) or getattr(torch.special, name)
    if name in ("lgamma", "digamma"):
        theirs = FROM_ZETA[name]
    assert_matches_torch(ours, theirs, x)
    assert_matches_torch(
        te.grad(lambda x: ops.sum(ours(x) * x)), torch.func.grad(lambda x: (theirs(x) * x).sum()), x
    )


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_values_follows_pytorch_at_ties_and_zeros(name):
    a, b = np.array([1.5, -2.0, 3.0, 0.0, 7.5]), np.array([0.4, 3.0, 3.0, -1.0, -2.0])
    assert_matches_torch(getattr(te, name), getattr(torch, name), a, b)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * b - a / b + (-a) * (-a),
        lambda a, b: a % b,
        lambda a, b: abs(a - 2) + abs(b),
        lambda a, b: a**3 + b**-1 + abs(b) ** 2.5 + 2**a,
    ],
)
def test_operators_follow_pytorch(formula):
    assert_matches_torch(formula, formula, np.array([2.0, -0.7, 5.3]), np.array([0.9, 1.7, -2.2]))


def test_a_power_follows_pytorch_at_a_zero_base_or_exponent():
    assert_matches_torch(te.power, torch.pow, np.array([0.0, 0, 0, 2, 3]), np.array([0.0, 1, 2.5, 0, -1.5]))


def test_a_fused_multiply_add_has_the_gradient_of_its_parts():
    def fused(a, b, c):
        return te.compute(a.shape, lambda i: fold.call("fma", a[i], b[i], c[i]))

    assert_matches_torch(fused, lambda a, b, c: a * b + c, *normal(3, 4))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_constant_in_a_gradient_has_the_type_of_its_tensor(dtype):
    x = te.placeholder((te.var("n"), 3), dtype)
    loss = ops.mean(ops.max(sum(getattr(ops, name)(x) for name in UNARY) + x**0.3 + te.maximum(x, 0.1), 1))
    (gradient,) = te.gradient(loss, [x])
    nodes = post_order(each for op in operations([gradient]) for each in op.expressions)
    assert {node.dtype for node in nodes if isinstance(node, Const) and node.dtype in FLOATS} == {dtype}
    assert gradient.dtype == dtype


def test_a_gradient_passes_through_float_conversions_and_not_through_integers():
    def loss(x):
        return ops.sum(x.astype("float16").astype("float64") * 3 + x.astype("int32") * x)

    gradient = run(te.grad(loss), np.float32([1.5, -2.25]))
    assert gradient.dtype == np.float32
    assert gradient.tolist() == [4, 1]
