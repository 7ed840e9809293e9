"""The memory and the number of processors that this process may use."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rl_toolkit.errors import InputError

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEGABYTE = 1 << 20


def _groups(controller: str) -> Iterator[Path]:
    """Yield the process's cgroups (v1 or v2) and their ancestors, since each may set a limit."""
    yield from (_ROOT, _ROOT / controller)  # A container may show only its own, as the root.
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_ROOT / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    return [int(word) for name in files for word in (group / name).read_text().split()]


def _if_set(limit: Callable[..., float], *arguments: object) -> float:
    """Return a limit, or infinity if it is absent, "max", 0 or -1."""
    with suppress(OSError, ValueError, KeyError):
        if (found := limit(*arguments)) > 0:
            return found
    return math.inf


def _bytes(group: Path, file: str) -> float:
    (limit,) = _numbers(group, file)
    return limit


def _quota(group: Path, *files: str) -> float:
    quota, period = _numbers(group, *files)
    return quota / period


def _slurm(*names: str) -> float:
    return math.prod(int(os.environ[f"SLURM_{name}"]) for name in names)


def memory() -> int:
    """Return the usable memory in bytes: the machine's, or less in a container or a Slurm job."""
    limits = [
        psutil.virtual_memory().total,
        _if_set(_slurm, "MEM_PER_NODE") * _MEGABYTE,
        _if_set(_slurm, "MEM_PER_CPU", "CPUS_ON_NODE") * _MEGABYTE,
    ]
    for group in _groups("memory"):
        limits += [_if_set(_bytes, group, x) for x in ("memory.max", "memory.limit_in_bytes")]
    return int(min(limits))


def processors() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _if_set(_slurm, "CPUS_ON_NODE"), _if_set(_slurm, "CPUS_PER_TASK")]
    for group in _groups("cpu"):
        limits.append(_if_set(_quota, group, "cpu.max"))
        limits.append(_if_set(_quota, group, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return max(1, int(min(limits)))


def require_memory(size: float, what: str, remedy: str) -> None:
    if size > (limit := memory()):
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB, but this process may use {limit / 1e9:,.1f} GB. "
            f"{remedy}"
        )
