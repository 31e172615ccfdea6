import os
import subprocess
import sys

import pytest

from tedsl.testing import available_targets


@pytest.mark.parametrize(
    "plugin", ["tedsl.testing", pytest.param("tedsl.testing.plugin", marks=pytest.mark.slow)]
)
def test_the_fixture_serves_another_project(plugin, tmp_path):
    (tmp_path / "test_theirs.py").write_text("def test_it(target):\n    print(f'<{target}>')\n")
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", "pytest", "-qs", "-p", plugin]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert [
        name for name in ("llvm", "cuda -emulate", "cuda") if f"<{name}>" in result.stdout
    ] == available_targets()
