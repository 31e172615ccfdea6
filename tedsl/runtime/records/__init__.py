"""Tuning records: what was measured, and which choices won. The formats are described in docs/tuning.md.

This module is on the path of every warm start, so it only says where the file is.
"""

from __future__ import annotations

import os

from tedsl.runtime.cache import cache_directory


def records_path() -> str:
    """Return the path of the records file. It may not exist yet."""
    chosen = os.environ.get("TEDSL_RECORDS")
    return os.path.expanduser(chosen) if chosen else os.path.join(cache_directory(), "records.sqlite")
