import sys

import pytest

from tests.cli.commands import KERNELS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds kernels.py."""
    (tmp_path / "kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path
