"""What this machine can take."""

import os

import psutil

from flowinfer.runtime.errors import FlowError


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes() -> int:
    return psutil.virtual_memory().available


def require_memory(size_bytes: float, purpose: str) -> None:
    """Refuse now what would end with the system killing the process."""
    if size_bytes > (free := free_bytes()):
        raise FlowError(f"{purpose} needs about {size_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free")
