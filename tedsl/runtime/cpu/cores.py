"""How many cores this process can really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator


def usable_cores() -> int:
    """Return the number of CPUs that the affinity mask and the control groups allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: threads that exceed a quota are all stopped until its period ends.
    return max(1, math.floor(min(allowed, cpu_quota())))


def cpu_quota(root: str = "/") -> float:
    """Return the tightest CPU quota of this process's control group and its ancestors, in cores."""
    quota = math.inf
    for folder in _control_groups(root):
        words = _read(folder, "cpu.max").split() or [
            _read(folder, name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) > 0 for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _control_groups(root: str) -> Iterator[str]:
    for line in _read(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            # In a container, the path may be the host's, and the group itself mounted at the top.
            parts = path.strip("/").split("/") if path != "/" else []
            for depth in range(len(parts) + 1):
                yield os.path.join(root, "sys/fs/cgroup", controllers, *parts[:depth])


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
