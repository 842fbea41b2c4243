"""The reference data that benchmarks and tests score against. None of it is in the repository or is trained on."""

from pathlib import Path

import numpy as np

from flowinfer.runtime import KSpace, Result
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.train.evaluation.scores import VelocityScores, score_velocity
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern

IN_VIVO_VENC_CM_S = 150
IN_VIVO_LINES = 126
AORTAS = {"ascending": (45, 96, 8), "descending": (86, 111, 5)}
"""Row, column and radius in the in-vivo slice."""


def magnitude_nrmse(images: np.ndarray, truth: np.ndarray) -> float:
    """Return the root mean square error of the magnitude, over the largest true one."""
    return float(np.sqrt(np.square(np.abs(images) - np.abs(truth)).mean()) / np.abs(truth).max())


def score_thorax(images: np.ndarray, data: Path) -> tuple[VelocityScores, float]:
    """The velocity scores and the magnitude's nRMSE in the aorta, for ``images (V, T, Z, Y, X)``."""
    with np.load(data / "thorax" / "truth.npz") as file:
        images, truth = images[:, :, file["roi"]], file["images_in_roi"]
    return score_velocity(flow_phase(images), flow_phase(truth)), magnitude_nrmse(images, truth)


def in_vivo_images(data: Path) -> np.ndarray:
    """Complex ``(2, T, 1, Y, X)``."""
    magnitude, stored = (
        np.load(data / "invivo-2d-flow" / f"example2D_{part}.npy").transpose(3, 2, 0, 1).astype(np.float32)
        for part in ("magnitude", "phase")
    )
    return np.stack([magnitude, magnitude * np.exp(1j * np.pi * (stored / 2048 - 1))])


def in_vivo_scan(
    images: np.ndarray, pattern: Pattern, rate: float, seed: int, kept_lines: int | None = None
) -> tuple[KSpace, np.ndarray]:
    """Return ``images`` through 10 simulated coils with added noise, and the coils' maps.

    With ``kept_lines`` the field of view is that much narrower, and the rest of the body folds over.
    """
    _, frames, _, lines, readout = images.shape
    rng = np.random.default_rng(seed)
    maps = surface_coils(10, (1, lines, readout), rng)
    coil_images = images[:, :, None] * maps
    if kept_lines:
        folding = np.eye(kept_lines, dtype=np.float32)[
            :, (np.arange(lines) - lines // 2 + kept_lines // 2) % kept_lines
        ]
        coil_images, lines = folding @ coil_images, kept_lines
    kspace = to_kspace(coil_images)
    kspace += np.percentile(np.abs(images[0]), 90) / 50 * complex_noise(kspace.shape, rng)
    return KSpace(kspace, sampling_mask(pattern, (2, frames, 1, lines), rate, rng), frame_ms=30), maps


def aorta_masks(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Return each aorta's disc ``(1, Y, X)``, also in a narrower field of view."""
    _, row, column = np.indices(shape[-3:])
    row = row + IN_VIVO_LINES // 2 - shape[-2] // 2
    return {name: np.hypot(row - y, column - x) <= radius for name, (y, x, radius) in AORTAS.items()}


def flow_errors(result: Result, images: np.ndarray) -> dict[str, tuple[float, float]]:
    """Return each aorta's errors of peak flow and net volume, against the fully sampled ``images``.

    Neither has a phase correction.
    """
    errors = {}
    for name in AORTAS:
        found, true = (
            flow_phase(each[:, :, aorta_masks(each.shape)[name]])[0].sum(1) for each in (result.images, images)
        )
        sign = np.sign(true[np.abs(true).argmax()])
        errors[name] = float((sign * found).max() / (sign * true).max() - 1), float(found.sum() / true.sum() - 1)
    return errors
