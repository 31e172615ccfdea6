"""Tell the user of a fault that costs only speed."""

from __future__ import annotations

import functools
import logging


@functools.cache
def complain(message: str) -> None:
    """Log ``message`` once. A warning would not do: many programs turn those into errors."""
    logging.getLogger("tedsl").warning(message)
