"""A GPU's templates schedule symbolic lengths by their hints. The kernel serves every size."""

import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.codegen.cuda.program import launches_of
from tests.codegen.cuda.building import automatic, whole_numbers

pytestmark = pytest.mark.cuda


def summed(rows, length, axis=1):
    x = te.placeholder((te.var("n", hint=rows), te.var("m", hint=length)))
    kernel = automatic([x], [ops.sum(x, axis)])
    for shape in (3, 5), (9, 700):
        np.testing.assert_array_equal(kernel(whole_numbers(*shape)), whole_numbers(*shape).sum(axis))
    return list(launches_of(kernel.program.steps))


def test_short_rows_share_a_warp_and_long_ones_get_a_block():
    (short,), (long,) = summed(10**6, 10), summed(10**4, 32000)
    assert short.block[0] <= 8 < short.block[1]
    assert long.block[:2] == (256, 1)


def test_a_few_long_rows_are_split_among_blocks():
    assert len(summed(2, 10**7)) == 2


def test_a_short_column_takes_one_thread():
    assert summed(12, 1000, axis=0)[0].block[1] == 1


@pytest.mark.parametrize("options", [{"hint": 0}, {"hint": 2.5}, {"hint": 3, "dtype": "float32"}])
def test_a_hint_is_a_positive_size(options):
    with pytest.raises(te.DTypeError, match="hint= of 'n'"):
        te.var("n", **options)
