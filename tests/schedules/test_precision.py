"""A GPU stores a half-typed tensor in its own type only where that changes no value."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl as te
from tedsl import ops
from tests.codegen.cuda.building import build, normal, spread


@pytest.mark.parametrize(
    ("formula", "reference", "stored"),
    [
        (lambda x: x.T, lambda x: x.T, "bfloat16"),
        (lambda x: ops.where(x > 0, -x, 0), lambda x: np.where(x > 0, -x, 0), "bfloat16"),
        (lambda x: ops.where(x > 0, x, 0.1), lambda x: np.where(x > 0, x, np.float32(0.1)), "float32"),
        (lambda x: x * 3, lambda x: x * 3, "float32"),
        (
            lambda x: (x.astype("float32") * 3).astype("bfloat16"),
            lambda x: (x * 3).astype("bfloat16").astype("float32"),
            "bfloat16",
        ),
    ],
)
def test_a_stored_half_tensor_is_narrow_only_if_it_is_exact(formula, reference, stored):
    x = te.placeholder((8, 8), "bfloat16", "x")
    value = formula(x)
    middle = te.compute(x.shape, lambda i, j: value[i, j], name="middle")
    y = middle.astype("float32")
    s = te.create_schedule(y)
    for stage in s.stages:
        if stage in (s[middle], s[y]):
            spread(stage)
        elif stage is not s[x]:
            stage.compute_inline()
    kernel = build(s, [x, y])
    assert [each.dtype for each in kernel.program.workspace] == [stored]
    values = normal(8, 8).astype("bfloat16")
    assert_array_equal(kernel(values), reference(values.astype("float32")))
