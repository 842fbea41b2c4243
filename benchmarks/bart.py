"""BART's locally low-rank reconstruction, the best peer. It gets the true coil maps, and k-space in its own format."""

from pathlib import Path

import ismrmrd
import numpy as np
from measure import run_timed

from flowinfer.runtime.readers.sources import open_scan

PICS = ("pics", "-S", "-i", "100", "-b", "8", "-R")
WEIGHTS = {"2d": 0.001, "thorax": 0.001, "chest": 0.022}
"""The weight of the prior. On `thorax` and `chest` it is the best of those that were tried."""


def write_cfl(path: Path, values: np.ndarray) -> None:
    """BART lists its axes from the fastest to the slowest."""
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, values.shape[::-1]))}\n")
    values.astype(np.complex64).tofile(path.with_suffix(".cfl"))


def run_bart(
    scan_path: Path, maps: np.ndarray, shape: tuple[int, ...], folder: Path, weight: float
) -> tuple[np.ndarray, float, float]:
    """Return images of ``shape (V, T, Z, Y, X)``, seconds and peak GB."""
    kspace = np.zeros((*shape[:2], *maps.shape), np.complex64)
    with open_scan(scan_path) as scan:
        for block in (each.where(~each.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)) for each in scan.blocks):
            at = block.head["idx"]
            kspace[at["set"], at["phase"], :, at["kspace_encode_step_2"], at["kspace_encode_step_1"]] = block.data
    write_cfl(folder / "kspace", kspace.reshape(-1, *[1] * 6, *maps.shape))  # Encodings and frames on axis 10.
    write_cfl(folder / "maps", maps)
    seconds, peak_gb = run_timed(
        "bart", *PICS, f"L:7:7:{weight}", folder / "kspace", folder / "maps", folder / "images"
    )
    return np.fromfile(folder / "images.cfl", np.complex64).reshape(shape), seconds, peak_gb
