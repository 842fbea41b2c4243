"""flow-infer and BART, side by side on the thorax scan:  python benchmarks/against_bart.py DATA

BART gets the true coil maps and k-space in its own format; flow-infer starts from the ISMRMRD file alone.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from accuracy import describe
from measure import infer_timed, run_timed
from reference_cases import score_thorax

from flowinfer.runtime import read_result
from flowinfer.runtime.sources import open_scan

PICS = ("pics", "-S", "-i", "100", "-b", "8", "-R", "L:7:7:0.001")


def write_cfl(path: Path, values: np.ndarray) -> None:
    """BART lists its axes from the fastest to the slowest."""
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, values.shape[::-1]))}\n")
    values.astype(np.complex64).tofile(path.with_suffix(".cfl"))


def run_bart(data: Path, folder: Path, shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
    maps = np.load(data / "thorax" / "maps.npy")
    kspace = np.zeros((*shape[:2], *maps.shape), np.complex64)
    with open_scan(data / "thorax" / "scan.h5") as scan:
        for block in scan.blocks:
            at = block.head["idx"]
            kspace[at["set"], at["phase"], :, at["kspace_encode_step_2"], at["kspace_encode_step_1"]] = block.data
    write_cfl(folder / "kspace", kspace.reshape(-1, *[1] * 6, *maps.shape))  # Encodings and frames on axis 10.
    write_cfl(folder / "maps", maps)
    seconds, _ = run_timed("bart", *PICS, folder / "kspace", folder / "maps", folder / "images")
    return np.fromfile(folder / "images.cfl", np.complex64).reshape(shape), seconds


if __name__ == "__main__":
    data = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = statistics.median(infer_timed(data / "thorax" / "scan.h5", folder)[0] for _ in range(3))
        images = read_result(folder / "flow.h5").images
        bart_images, bart_seconds = run_bart(data, folder, images.shape)
    for method, each, time_s in (("flow-infer", images, seconds), ("BART", bart_images, bart_seconds)):
        scores, nrmse = score_thorax(each, data)
        print(f"{method}: {time_s:.1f} s, {describe(scores)}, nRMSE {nrmse:.3f}")
    print(f"flow-infer is {bart_seconds / seconds:.1f} times as fast")
