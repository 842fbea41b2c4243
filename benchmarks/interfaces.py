"""Time through the command line, the server and Python:  python benchmarks/interfaces.py [CASE ...]

The case "soak" sends 200 scans of changing sizes to one server, and reports its memory.
"""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from measure import BIN, infer_timed, run_timed

from flowinfer.runtime import reconstruct
from flowinfer.runtime.mrd_hdf5 import write_hdf5
from flowinfer.runtime.mrd_messages import CLOSE, Kind, read_messages
from flowinfer.runtime.mrd_stream import messages_from_scan
from flowinfer.runtime.readouts import RawScan
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Protocol

CASES = {
    "small": Protocol(matrix=(8, 40, 12), frames=8, rate=8),
    "2d": Protocol(matrix=(192, 128, 1), frames=24, encodings=2, rate=8),
    "papers": Protocol(matrix=(108, 84, 18), frames=28, rate=30),
    "32-coils": Protocol(matrix=(48, 84, 24), frames=16, coils=32, rate=20),
    "typical": Protocol(matrix=(112, 112, 36), frames=16, rate=30),
}
SOAK_SCANS = 200


@contextmanager
def server(folder: Path) -> Iterator[tuple[int, psutil.Process]]:
    """Its port on loopback, and its process."""
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen([BIN / "flow-serve", "--port", "0", "--state-dir", folder], stderr=file) as process,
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


def compare(name: str, folder: Path) -> None:
    scan, _ = simulate_scan(CASES[name])
    write_hdf5(scan, folder / "scan.h5")
    command_s, peak_gb = infer_timed(folder / "scan.h5", folder)
    with server(folder) as (port, _):
        server_s = served_seconds(port, scan)
    started = time.perf_counter()
    reconstruct(folder / "scan.h5")
    python_s = time.perf_counter() - started
    print(
        f"{name}: flow-infer {command_s:.1f} s and {peak_gb:.2f} GB, server {server_s:.1f} s, Python {python_s:.1f} s",
        flush=True,
    )


def soak(folder: Path) -> None:
    scans = [
        simulate_scan(Protocol(matrix=(4, 30 + number, 12), frames=6 + number % 4, rate=8))[0] for number in range(20)
    ]
    with server(folder) as (port, process):
        for number in range(1, SOAK_SCANS + 1):
            served_seconds(port, scans[number % len(scans)])
            if number % 20 == 0:
                print(f"after {number} scans: {process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()} open files")


if __name__ == "__main__":
    print(f"flow-infer --help: {run_timed(BIN / 'flow-infer', '--help')[0]:.2f} s")
    for case in sys.argv[1:] or [*CASES, "soak"]:
        with tempfile.TemporaryDirectory() as temporary:
            soak(Path(temporary)) if case == "soak" else compare(case, Path(temporary))
