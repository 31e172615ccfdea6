"""Settings shared by all tests."""

import atexit
import os
import shutil
import tempfile

from hypothesis import settings

from tedsl.testing import target  # noqa: F401  (a fixture; a checkout that is not installed has no plugin)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.setdefault("TEDSL_NUM_THREADS", "2")
# Tests neither see nor touch the user's kernels and tuning records.
os.environ["TEDSL_CACHE_DIR"] = tempfile.mkdtemp(prefix="tedsl-tests-")
os.environ.pop("TEDSL_RECORDS", None)
atexit.register(shutil.rmtree, os.environ["TEDSL_CACHE_DIR"], ignore_errors=True)
