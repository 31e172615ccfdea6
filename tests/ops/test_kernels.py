"""Every operator and loss, compiled with its gradients for each target."""

import numpy as np
import pytest

from tedsl.ir.dtypes import FLOATS, HALVES
from tedsl.testing import check_function
from tests.nn import catalogue as losses
from tests.ops import catalogue as operators
from tests.ops.harness import compare, exhaustive

GROUPS = operators.GROUPS | losses.GROUPS
CASES = operators.CASES + losses.CASES + losses.OTHER_OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_in_one_kernel_matches_pytorch(group, target):
    compare(GROUPS[group], "float32", target)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", GROUPS)
def test_a_group_passes_check_function_against_pytorch(group, dtype, target):
    cases, arrays, places, varied = GROUPS[group], [], [], []
    for case in cases:
        places.append(slice(len(arrays), len(arrays) + len(case.inputs)))
        varied += [len(arrays) + k for k in case.varied]
        arrays += case.arrays(dtype)

    def references(inputs, heads):
        for case, place, head in zip(cases, places, heads, strict=True):
            yield case.reference([np.asarray(x) for x in inputs[place]], head)

    check_function(
        lambda *inputs: [case.ours(*inputs[place]) for case, place in zip(cases, places, strict=True)],
        forward=lambda *inputs: [each[0] for each in references(inputs, [None] * len(cases))],
        backward=lambda heads, *inputs: [x for each in references(inputs, heads) for x in each[1:]],
        values=arrays,
        grad_input_vars=varied,
        numerical_grads=False,
        only_targets=target,
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group", losses.GROUPS)
def test_losses_in_half_types_match_pytorch_rounded(group, dtype, target):
    compare(GROUPS[group], dtype, target)


def check(case, dtype, target):
    """Compare the value and the gradients with PyTorch's, and the gradients with finite differences too."""
    arrays = case.arrays(dtype)
    differentiable = case.reference(arrays)[0].dtype.kind == "f"

    def backward(head_grads, *inputs):
        return case.reference([np.asarray(x) for x in inputs], head_grads)[1:]

    check_function(
        case.ours,
        forward=lambda *inputs: case.reference([np.asarray(x) for x in inputs])[0],
        backward=backward if differentiable else None,
        values=arrays,
        # By definition, a variance that is raised to eps keeps a gradient that its value does not have.
        numerical_grads=False if case.name.startswith("gaussian_nll_loss full") else "if_possible",
        grad_input_vars=case.varied if differentiable else [],
        only_targets=target,
    )


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_passes_check_function(case, dtype, target):
    check(case, dtype, target)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("group", operators.GROUPS)
def test_operators_compile_with_symbolic_shapes(group, target):
    compare(GROUPS[group], "float64", target, symbolic=True)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group", losses.OTHER_SHAPES)
def test_losses_match_pytorch_in_every_type_and_shape(group, dtype, target):
    compare(losses.OTHER_SHAPES[group], dtype, target)
