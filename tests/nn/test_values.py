"""Each loss and its gradients, by the evaluator, against PyTorch's float64 result rounded."""

import pytest

from tedsl.ir.dtypes import FLOATS
from tests.nn.catalogue import CASES, OTHER_OPTIONS, OTHER_SHAPES
from tests.ops.harness import compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize("case", CASES + OTHER_OPTIONS, ids=lambda case: case.name)
def test_a_loss_matches_pytorch_in_every_floating_type(case):
    for dtype in FLOATS:
        compare([case], dtype, symbolic=dtype == "float32" and "normalized_shape" not in case.name)


@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_losses_match_pytorch_for_scalar_empty_and_many_axes(name):
    for dtype in FLOATS:
        compare(OTHER_SHAPES[name], dtype, symbolic=dtype == "float32")
