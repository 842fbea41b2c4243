"""What this machine can take."""

import contextlib
import os
from pathlib import Path

import psutil

from flowinfer.runtime.errors import FlowError

CGROUP = Path("/sys/fs/cgroup")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes() -> int:
    """Return the least memory that the machine, a container's limit and the process's own limit leave."""
    free = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
        usage = (CGROUP / "memory.stat").read_text().split()
        # Only anonymous memory counts as used, since the file cache gives way.
        used_bytes = int(usage[usage.index("anon") + 1])
        free.append(int((CGROUP / "memory.max").read_text()) - used_bytes)
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit_bytes := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit_bytes - process.memory_info().vms)
    return min(free)


def require_memory(size_bytes: float, purpose: str) -> None:
    """Refuse now what would end with the system killing the process."""
    if size_bytes > (free := free_bytes()):
        raise FlowError(
            f"{purpose} needs about {size_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free; check the "
            "sizes, or use a larger machine"
        )
