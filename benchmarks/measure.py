"""Time and memory of whole processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent


def run_timed(*command: object) -> tuple[float, float]:
    """Wall seconds and peak resident GB of a command that must succeed."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def infer_timed(scan: Path, folder: Path) -> tuple[float, float]:
    return run_timed(BIN / "flow-infer", scan, "-o", folder, "--format", "h5", "--overwrite")
