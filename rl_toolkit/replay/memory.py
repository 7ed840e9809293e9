"""How much memory replay may count on."""

from contextlib import suppress
from pathlib import Path

import psutil


def limit() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))
