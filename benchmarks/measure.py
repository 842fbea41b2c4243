"""Time and memory of whole processes."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def run_timed(*command: object) -> tuple[float, float]:
    """Wall seconds and peak resident GB of a command that must succeed."""
    started, peak_bytes = time.perf_counter(), 0
    # Sampled, because the kernel's own peak for a child starts at the size of its parent.
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, peak_bytes / 1e9


def infer_timed(scan: Path, folder: Path) -> tuple[float, float]:
    return run_timed(BIN / "flow-infer", scan, "-o", folder, "--format", "h5", "--overwrite")
