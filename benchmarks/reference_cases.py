"""The reference data that benchmarks and tests score against. None of it is in the repository or is trained on."""

from pathlib import Path

import numpy as np

from flowinfer.runtime import KSpace, Result
from flowinfer.runtime.fourier import to_kspace
from flowinfer.train.scores import VelocityScores, score_velocity
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern

IN_VIVO_VENC_CM_S = 150
AORTAS = {"ascending": (45, 96, 8), "descending": (86, 111, 5)}
"""Row, column and radius in the in-vivo slice."""


def _phase(images: np.ndarray) -> np.ndarray:
    return np.angle(images[1:] * images[:1].conj())


def score_thorax(images: np.ndarray, data: Path) -> tuple[VelocityScores, float]:
    """The velocity scores and the magnitude's nRMSE in the aorta, for ``images (V, T, Z, Y, X)``."""
    with np.load(data / "thorax" / "truth.npz") as file:
        images, truth = images[:, :, file["roi"]], file["images_in_roi"]
    nrmse = np.sqrt(np.square(np.abs(images) - np.abs(truth)).mean()) / np.abs(truth).max()
    return score_velocity(_phase(images), _phase(truth)), float(nrmse)


def in_vivo_scan(data: Path, pattern: Pattern, rate: float, seed: int) -> tuple[KSpace, np.ndarray]:
    """The in-vivo slice through 10 simulated coils with added noise, and its velocity ``(T, Y, X)`` in cm/s."""
    magnitude, stored = (
        np.load(data / "invivo-2d-flow" / f"example2D_{part}.npy")[:, :, 0].transpose(2, 0, 1).astype(np.float32)
        for part in ("magnitude", "phase")
    )
    frames, lines, readout = magnitude.shape
    phase = np.pi * (stored / 2048 - 1)
    rng = np.random.default_rng(seed)
    maps = np.moveaxis(surface_coils(10, (readout, 1, lines), rng), 0, -1)
    images = np.stack([magnitude, magnitude * np.exp(1j * phase)])
    kspace = to_kspace(images[:, :, None, None] * maps)
    kspace += np.percentile(magnitude, 90) / 50 * complex_noise(kspace.shape, rng)
    return KSpace(kspace, sampling_mask(pattern, (2, frames, 1, lines), rate, rng)), phase / np.pi * IN_VIVO_VENC_CM_S


def peak_flow_errors(result: Result, velocity: np.ndarray) -> dict[str, float]:
    """Each aorta's peak flow over that of the fully sampled ``velocity``, less 1."""
    row, column = np.indices(velocity.shape[1:])
    errors = {}
    for name, (centre_row, centre_column, radius) in AORTAS.items():
        disc = np.hypot(row - centre_row, column - centre_column) <= radius
        found, true = (each[:, disc].sum(1) for each in (result.velocity[0, :, 0], velocity))
        sign = np.sign(true[np.abs(true).argmax()])
        errors[name] = float((sign * found).max() / (sign * true).max() - 1)
    return errors
