"""When stages have no order, the refusal names the placement or the overwrite that is to blame."""

import numpy as np
import pytest

import tedsl as te
from tedsl.codegen.pipeline import build_loops
from tests.codegen.loops import HASWELL
from tests.programs import run

X, W = te.placeholder((8,), name="x"), te.placeholder((8,), name="w")


def share(s, follower, leader):
    s[follower].compute_with(s[leader], leader.op.axis[0])


def test_only_the_placement_in_the_cycle_is_undone():
    first = te.compute((8,), lambda i: X[i] + 1, name="first")
    between = te.compute((8,), lambda i: first[7 - i], name="between")
    later = te.compute((8,), lambda i: first[i] * 2, name="later")
    innocent = te.compute((8,), lambda i: later[i] * 2, name="innocent")
    last = te.compute((8,), lambda i: between[i] * 3, name="last")
    s = te.create_schedule([innocent, last])
    share(s, innocent, later)
    share(s, last, first)
    x = np.arange(8, dtype="float32")
    with pytest.warns(te.PlacementWarning) as warned:
        results = run([innocent, last], {X: x}, s)
    assert {str(each.message).split()[0] for each in warned} == {"'last'"}
    np.testing.assert_array_equal(results, [(x + 1) * 4, (x[::-1] + 1) * 3])


@pytest.mark.filterwarnings("error::tedsl.PlacementWarning")
@pytest.mark.parametrize("shares_loops", [False, True])
def test_the_overwrite_that_leaves_no_order_is_the_one_named(shares_loops):
    harmless = te.compute((8,), lambda i: W[i] * 2, name="harmless")
    doubled = te.compute((8,), lambda i: X[i] * 2, name="doubled")
    mirrored = te.compute((8,), lambda i: doubled[7 - i] + X[i], name="mirrored")
    s = te.create_schedule([harmless, doubled, mirrored])
    if shares_loops:
        share(s, harmless, doubled)
    with pytest.raises(te.ScheduleError, match="'doubled' cannot be written over 'x'"):
        build_loops(s, [X, W, harmless, doubled, mirrored], HASWELL, overwrites={harmless: W, doubled: X})


def test_a_placement_that_fails_by_itself_does_not_cost_the_overwrite():
    first = te.compute((8,), lambda i: X[i] + 1, name="first")
    between = te.compute((8,), lambda i: first[7 - i], name="between")
    last = te.compute((8,), lambda i: between[i] * 3, name="last")
    s = te.create_schedule(last)
    share(s, last, first)
    with pytest.warns(te.PlacementWarning, match="must run between the two"):
        function = build_loops(s, [X, last], HASWELL, overwrites={last: X})
    assert [(output.name, donor.name) for output, donor in function.overwrites] == [("last", "x")]


def test_what_runs_after_a_placement_warning_is_the_trace_with_the_step_that_it_names():
    first = te.compute((8,), lambda i: X[i] + 1, name="first")
    between = te.compute((8,), lambda i: first[7 - i], name="between")
    last = te.compute((8,), lambda i: between[i] * 3, name="last")
    s = te.create_schedule(last)
    share(s, last, first)
    before = repr(s), s.trace.to_json()
    with pytest.warns(te.PlacementWarning, match=r"s\['last'\].compute_root\(\)"):
        settled = str(te.lower(s, [X, last]))
    assert (repr(s), s.trace.to_json()) == before
    s["last"].compute_root()
    assert str(te.lower(s, [X, last])) == settled
