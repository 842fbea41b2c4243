"""One server's memory over 200 scans of changing sizes:  python benchmarks/soak.py"""

import tempfile
from pathlib import Path

from measure import served_seconds, server

from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Protocol

SCANS = 200

if __name__ == "__main__":
    scans = [simulate_scan(Protocol(matrix=(4, 30 + n, 12), frames=6 + n % 4, rate=8))[0] for n in range(20)]
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as (port, process):
        for number in range(1, SCANS + 1):
            served_seconds(port, scans[number % len(scans)])
            if number % 20 == 0:
                print(f"after {number} scans: {process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()} open files")
