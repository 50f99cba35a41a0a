"""The process's limit on open files."""

from __future__ import annotations

import os
import resource


def allow_descriptors(count: int) -> int:
    """Raises the soft limit if it is in the way of `count` more. Returns how many more fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = len(os.listdir("/proc/self/fd"))
    needed = min(taken + count, hard)
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    return max(needed, soft) - taken
