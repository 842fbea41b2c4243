"""Time and memory of whole processes, and of a server on loopback."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, read_messages
from flowinfer.runtime.readers.mrd_stream import messages_from_scan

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


@contextmanager
def server(folder: Path, *options: object) -> Iterator[tuple[int, psutil.Process]]:
    """Its port on loopback, and its process."""
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            [BIN / "flow-serve", "--port", "0", "--state-dir", folder, *map(str, options)], stderr=file
        ) as process,
    ):
        try:
            while not (found := re.search(r"listening on \S+:(\d+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield int(found[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def served_seconds(port: int, scan: RawScan) -> float:
    """From the last readout to the last image. The scan is sent at full speed, so the server gets no head start."""
    with socket.create_connection(("127.0.0.1", port), timeout=1800) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(map(bytes, [*messages_from_scan(scan), CLOSE])))
        sent = time.perf_counter()
        if Kind.IMAGE not in {message.kind for message in read_messages(stream)}:
            sys.exit("the server sent no images")
        return time.perf_counter() - sent
