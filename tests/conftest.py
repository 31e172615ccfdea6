"""Settings shared by all tests."""

import atexit
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from tedsl.testing import available_targets, target  # noqa: F401  (a checkout has no plugin for the fixture)
from tests.devices import CUDA

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.setdefault("TEDSL_NUM_THREADS", "2")
# Tests neither see nor touch the user's kernels and tuning records.
os.environ["TEDSL_CACHE_DIR"] = tempfile.mkdtemp(prefix="tedsl-tests-")
os.environ["TEDSL_RECORDS"] = os.path.join(os.environ["TEDSL_CACHE_DIR"], "records.sqlite")
atexit.register(shutil.rmtree, os.environ["TEDSL_CACHE_DIR"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("target") == CUDA:
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cuda" not in available_targets():
        pytest.skip("this machine has no usable GPU")
