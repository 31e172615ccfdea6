import pytest


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """Each test has a records file of its own, which no other test's jit can meet."""
    path = tmp_path / "records.sqlite"
    monkeypatch.setenv("TEDSL_RECORDS", str(path))
    return path
