import pytest

from tedsl.codegen.cuda.passes import matrix_instructions
from tedsl.codegen.intrinsics.ptx import load_function
from tedsl.driver import self_check
from tedsl.driver.targets import resolve_target
from tests.devices import CUDA

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error")]
check_again = self_check.matrix_instructions_work.__wrapped__


def test_the_matrix_instructions_agree_with_their_scalar_loops():
    assert check_again(resolve_target(CUDA))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_misread_layout_is_noticed(transposed, monkeypatch, tmp_path):
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        matrix_instructions, "load_function", lambda count, _: load_function(count, transposed)
    )
    with pytest.warns(RuntimeWarning, match="tensor cores gave a wrong"):
        assert not check_again(resolve_target(CUDA))
