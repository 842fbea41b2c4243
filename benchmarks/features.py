"""Each feature round the solver, on a small input and on one ten times as large:  python benchmarks/features.py

Scans are zero filled, so that the network's time hides nothing. The seconds are those of a whole command, of a running
server from the first readout to the last image, and of a call in a Python that has made it before.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from measure import BIN, run_timed, served_seconds, server

from flowinfer.runtime import find_vessels, reconstruct, write_outputs
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern, Protocol

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from twix_files import FRAME_TICKS, Line, flow_twix

MATRICES = ((48, 48, 16), (104, 104, 34))
SETTINGS = 'model = "zero-filled"\ndirections = "phase,read,slice"\n'
Seconds = dict[str, float]


def second_call_seconds(action: Callable[[], object]) -> float:
    action()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def command_seconds(name: str, *arguments: object) -> float:
    return run_timed(BIN / name, *arguments, "--overwrite")[0]


def reconstruction(path: Path, settings_text: str) -> Seconds:
    folder, settings = path.parent, path.with_suffix(".toml")
    settings.write_text(settings_text)
    command = command_seconds("flow-infer", path, "-o", folder / "result", "--format", "h5", "--settings", settings)
    with server(folder, "--settings", settings) as (port, _), open_scan(path) as scan:
        started = time.perf_counter()
        served_seconds(port, scan)
        served = time.perf_counter() - started
    python = second_call_seconds(lambda: reconstruct(path, settings=settings))
    return {"command": command, "server": served, "Python": python}


def twix(matrix: tuple[int, int, int], folder: Path) -> dict[str, Seconds]:
    """Read a fully sampled file of 3 frames, 4 encodings and 4 coils, whose images are random and still."""
    readout, lines, partitions = matrix
    rng, centre = np.random.default_rng(0), (readout, lines // 2, partitions // 2)
    still, readouts = complex_noise((partitions, lines, 4, 2 * readout), rng), []
    for number, (kz, ky, frame, encoding) in enumerate(product(range(partitions), range(lines), range(3), range(4))):
        counters = {"line": ky, "partition": kz, "phase": frame, "set": encoding}
        data = still[kz, ky] + 0.02 * complex_noise(still.shape[2:], rng)
        readouts.append(Line(data, 0, counters, centre, number * FRAME_TICKS // 4, frame * FRAME_TICKS))
    sizes = {"lBaseResolution": readout, "lPhaseEncodingLines": lines, "lPartitions": partitions}
    protocol = {f"sKSpace.{name}": size for name, size in (sizes | {"lImagesPerSlab": partitions}).items()}
    (path := folder / "meas.dat").write_bytes(flow_twix(protocol, readouts))
    converted = command_seconds("flow-convert", path, "-o", folder / "twix.h5")
    return {"twix": reconstruction(path, SETTINGS), "twix to ISMRMRD": {"command": converted}}


def array(matrix: tuple[int, int, int], folder: Path) -> dict[str, Seconds]:
    np.save(path := folder / "k.npy", complex_noise((4, 3, 4, *matrix[::-1]), np.random.default_rng(0)))
    options = ("--axes", "V,T,C,Z,Y,X", "--voxel-mm", "2,2,2", "--frame-ms", 40)
    return {"array to ISMRMRD": {"command": command_seconds("flow-convert", path, "-o", folder / "k.h5", *options)}}


def breathing(matrix: tuple[int, int, int], folder: Path) -> dict[str, Seconds]:
    scan, _ = simulate_scan(Protocol(matrix=matrix, frames=8, coils=6, rate=6, breathing_mm=10))
    write_hdf5(scan, path := folder / "breathing.h5")
    if reconstruct(path, model="zero-filled").reading.breathing.reason:
        sys.exit("the breathing was not found, so its correction would not be timed")
    return {"breathing": reconstruction(path, 'model = "zero-filled"')}


def measuring(matrix: tuple[int, int, int], folder: Path) -> dict[str, Seconds]:
    scan, truth = simulate_scan(Protocol(matrix=matrix, frames=10, coils=1, pattern=Pattern.FULL, rate=1))
    result = reconstruct(scan, coil_maps=truth.maps)
    write_outputs(result, folder / "full", "h5")
    stored, table = folder / "full" / "flow.h5", folder / "flows.csv"
    seconds = {
        "vessels": {
            "command": command_seconds("flow-measure", stored, "--table", table),
            "Python": second_call_seconds(lambda: find_vessels(replace(result))),
        }
    }
    for name in ("report", "dicom"):
        seconds[name] = {
            "command": command_seconds("flow-convert", stored, "-o", folder / name, "--format", name),
            "Python": second_call_seconds(lambda n=name: write_outputs(replace(result), folder / n, n, overwrite=True)),
        }
    return seconds


if __name__ == "__main__":
    for feature in (twix, array, breathing, measuring):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = feature(MATRICES[0], Path(first)), feature(MATRICES[1], Path(second))
        for name, ways in small.items():
            pairs = ((way, few, large[name][way]) for way, few in ways.items())
            print(
                f"{name}:", "; ".join(f"{way} {a:.2f} and {b:.2f} s ({b / a:.1f}x)" for way, a, b in pairs), flush=True
            )
