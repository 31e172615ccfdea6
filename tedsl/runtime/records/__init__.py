"""Tuning records: what was measured, and which choices won. The formats are described in docs/tuning.md.

This module is on the path of every warm start, so it only says where the file is.
"""

from __future__ import annotations

import os

import platformdirs

from tedsl.runtime.cache import cache_directory

_NAME = "records.sqlite"


def records_path() -> str:
    """Return the path of the records file. It may not exist yet."""
    if chosen := os.environ.get("TEDSL_RECORDS"):
        return os.path.expanduser(chosen)
    path = os.path.join(platformdirs.user_data_dir("tedsl"), _NAME)
    if os.path.isfile(earlier := os.path.join(cache_directory(), _NAME)):
        from tedsl.runtime.records.migration import migrate

        return migrate(earlier, path)
    return path
