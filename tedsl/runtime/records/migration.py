"""Carry records from the cache folder, where tedsl 0.1 keeps them, to the user's data folder."""

from __future__ import annotations

import os
import pathlib

from tedsl.runtime.cache import make_key
from tedsl.runtime.log import complain
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import RecordsError

_PATIENCE = 2.0


def migrate(earlier: str, path: str) -> str:
    """Merge the file ``earlier`` into ``path``, unless that has been done, and return the one to use.

    The earlier file stays as it is, since another user or another release may share the cache. A receipt
    beside ``path`` names the state that was merged, so that a record that is forgotten stays so.
    """
    try:
        status = os.stat(earlier)
        state = make_key(os.path.realpath(earlier), str(status.st_size), str(status.st_mtime_ns))
        receipt = pathlib.Path(path).with_name("migrated") / state
        if receipt.exists() or os.path.realpath(earlier) == os.path.realpath(path):
            return path
        with Store(earlier, _PATIENCE) as source:
            records = source.records()
    except (RecordsError, OSError) as error:
        complain(f"tedsl is leaving out the tuning records in its cache folder: {error}")
        return path
    try:
        with Store(path, _PATIENCE) as store:
            store.add(records, overrule=False)
        receipt.parent.mkdir(exist_ok=True)
        receipt.touch()
    except (RecordsError, OSError) as error:
        complain(f"tedsl could not copy the tuning records in {earlier!r}, so keep that file: {error}")
        return path if os.path.exists(path) else earlier
    return path
