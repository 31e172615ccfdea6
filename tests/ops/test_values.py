"""Each operator's value and gradient, by the evaluator, against PyTorch."""

import pytest

from tests.ops.catalogue import CASES
from tests.ops.harness import compare


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_operator_matches_pytorch_with_known_and_symbolic_shapes(case):
    compare([case], "float64")
    compare([case], "float32", symbolic=True)
    compare([case], "bfloat16")
