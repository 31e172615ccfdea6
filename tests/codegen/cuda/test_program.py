import pytest

from tedsl.codegen.cuda.program import Launch, Loop, Workspace, sized_steps, workspace_layout
from tedsl.errors import ShapeError
from tests.runtime.cuda.programs import SCAN, C, N, size

ONE = (1, 1, 1)


def launches(step, *sizes):
    return sized_steps(SCAN._replace(steps=(step,)), sizes, shared_limit=1000)


def test_nested_loops_count_as_further_sizes_and_empty_grids_are_skipped():
    outer, inner = ("size", 2), ("size", 3)
    step = Loop(N, (Loop(C, (Launch("k", (outer, 1, 1), ONE, (size(("+", ("*", outer, 10), inner)),)),)),))
    found = [(launch.grid[0], launch.arguments[0].value) for launch in launches(step, 3, 2)]
    assert found == [(1, 10), (1, 11), (2, 20), (2, 21)]


@pytest.mark.parametrize(
    ("launch", "largest", "message"),
    [
        (Launch("k", (N, 1, 1), ONE, ()), 2**31 - 1, "2147483648 blocks along blockIdx.x.*Split"),
        (Launch("k", (1, N, 1), ONE, ()), 65535, "65536 blocks along blockIdx.y.*to blockIdx.x"),
        (Launch("k", ONE, (1, 1, N), ()), 64, "65 threads along threadIdx.z"),
        (Launch("k", ONE, (N, 32, 1), ()), 32, "1056 threads in a block"),
        (Launch("k", ONE, ONE, (), ("*", N, 4)), 250, "1004 bytes of dynamic shared memory"),
        (Launch("k", (N, 1, 1), ONE, (), cluster=(2, 1, 1)), 4, "clusters of 2"),
    ],
)
def test_sizes_past_a_limit_are_refused_by_name(launch, largest, message):
    assert len(launches(launch, largest, 0)) == 1
    with pytest.raises(ShapeError, match=f"'scan' cannot run with n = {largest + 1}, c = 0: .*{message}"):
        launches(launch, largest + 1, 0)


def test_workspace_buffers_are_aligned_and_apart():
    buffers = [Workspace("a", "float32", N), Workspace("b", "int8", ("-", C, 9)), Workspace("c", "int8", 256)]
    assert workspace_layout(SCAN._replace(workspace=buffers), [260, 1]) == ([0, 512, 512], 768)
