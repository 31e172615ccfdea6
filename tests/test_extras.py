import pytest

from tests.runtime.processes import run_python


@pytest.mark.parametrize("extra", ["torch", "jax", "onnx"])
def test_a_bridge_without_its_library_gives_the_line_that_installs_it(extra):
    code = f"""
        import sys
        sys.modules["{extra}"] = None
        try:
            import tedsl.{extra}
        except ImportError as error:
            print(error)
    """
    assert run_python(code).endswith(f'pip install "tedsl[{extra}]"')


def test_the_pycuda_launcher_without_pycuda_gives_the_line_that_installs_it():
    code = """
        import sys
        sys.modules["pycuda"] = None
        import numpy as np
        import tedsl as te
        try:
            te.jit(lambda x: x + 1, target="cuda -launcher=pycuda")(np.ones(4, "float32"))
        except te.TargetError as error:
            print(error)
    """
    assert run_python(code).endswith('pip install "tedsl[pycuda]"')
