"""What this machine can take."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from flowinfer.runtime.errors import FlowError

CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


@cache
def core_count() -> int:
    """Return the cores that this process may use, within the CPU quota of its container, service or batch job."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
                quota_us, period_us = (int(word) for name in names for word in (group / name).read_text().split())
                if quota_us > 0:
                    cores.append(math.ceil(quota_us / period_us))
    return min(cores)


@cache
def limit_library_threads() -> None:
    """Hold BLAS and OpenMP to the quota, as they start a thread for each of the host's cores."""
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().lib_controllers:
        if library.num_threads > core_count():
            library.set_num_threads(core_count())


def total_bytes() -> int:
    """Return the machine's memory, or the limit of this process's container, service or batch job if that is less."""
    return min([psutil.virtual_memory().total, *(limit_bytes for limit_bytes, _ in _memory_limits())])


def free_bytes() -> int:
    """Return the least memory that the machine, a container's limit and the process's own limit leave."""
    free = [psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())]
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit_bytes := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit_bytes - process.memory_info().vms)
    return min(free)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit and its use in bytes. Only anonymous memory counts as used, since the file cache gives way."""
    for group in _control_groups("memory"):
        for limit_name, use_name in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
                limit_bytes = int((group / limit_name).read_text())
                usage = (group / "memory.stat").read_text().split()
                yield limit_bytes, int(usage[usage.index(use_name) + 1])


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of all above it, as each of their limits holds."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:  # This is not Linux.
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        # Version 2 names no controllers, and version 1 mounts each in a folder of its own.
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUP / controllers / each for each in (group, *group.parents))


def require_memory(size_bytes: float, purpose: str) -> None:
    """Refuse now what would end with the system killing the process."""
    if size_bytes > (free := free_bytes()):
        raise FlowError(
            f"{purpose} needs about {size_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free; check the "
            "sizes, or use a larger machine"
        )
