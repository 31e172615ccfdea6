import numpy as np
import pytest

import tedsl as te
from tests.guard_pages import Guarded


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "int16"), ("int64", "int32"), ("int32", "int8")])
def test_a_narrowed_last_lane_writes_only_its_own_element(wide, narrow):
    x = te.placeholder((17,), wide)
    y = te.compute((17,), lambda i: x[i].astype(narrow))
    s = te.create_schedule(y)
    s[y].vectorize(s[y].split(y.op.axis[0], 16)[1])
    result = Guarded(np.zeros(17, narrow), at_end=False)
    te.build(s, [x, y])(np.arange(17, dtype=wide), result.array)
    assert result.is_intact() and list(result.array) == list(range(17))
