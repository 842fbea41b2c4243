"""Flow that a smoothing model could get wrong. It is drawn in another way than training's planes, not trained on."""

import numpy as np

from flowinfer.runtime import KSpace
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern

VENC_CM_S = 150
FRAMES, SHAPE, FINE, SNR = 20, (24, 72, 4), 4, 25
CYCLE = np.arange(FRAMES) / FRAMES
SYSTOLE = np.sin(np.pi * np.minimum(CYCLE / 0.36, 1)) ** 2
CASES = {
    "stenotic jet": (5, lambda r, across: np.exp(-((across / 1.5) ** 4)) - 0.08 * (1 - r**2), 135 * SYSTOLE),
    "vessel two voxels wide": (1, lambda r, across: 1 - r**2, 100 * SYSTOLE + 10),
    "retrograde flow": (5, lambda r, across: 1 - r**4, 110 * SYSTOLE - 45 * np.roll(SYSTOLE, 7)),
    "one-frame event": (5, lambda r, across: 1 - r**4, 90.0 * (np.arange(FRAMES) == 9)),
    "no flow": (5, lambda r, across: 0 * r, 0 * CYCLE),
}
"""Radius in voxels; profile, from the relative radius and the distance from a point off centre; waveform in cm/s."""


def stress_scan(name: str, rate: float, seed: int = 0) -> tuple[KSpace, np.ndarray, np.ndarray]:
    """A tube along the readout: the scan, its noise-free images ``(V, T, Z, Y, X)`` and its lumen ``(Z, Y, X)``."""
    radius, profile, waveform = CASES[name]
    rng = np.random.default_rng(seed)
    z, y = (np.indices([FINE * size for size in SHAPE[:2]]) + 0.5) / FINE
    body = (np.hypot((z - 12) / 16, (y - 36) / 32) < 1) * (0.5 + 0.15 * np.sign(np.sin(y / 4) * np.cos(z / 3)))
    relative = np.hypot(z - 11, y - 30) / radius
    velocity = np.multiply.outer(
        np.outer([0, 0.95, 0.25, -0.18], waveform), profile(relative, np.hypot(z - 12, y - 31.5))
    )
    fine = np.where(relative < 1, np.exp(1j * np.pi * velocity / VENC_CM_S), body) * np.exp(0.03j * (y - z))

    def coarse(values: np.ndarray) -> np.ndarray:
        means = values.reshape(*values.shape[:-2], SHAPE[0], FINE, SHAPE[1], FINE).mean((-3, -1))
        return np.repeat(means[..., None], SHAPE[2], -1)

    images, maps = coarse(fine), surface_coils(10, SHAPE, rng)
    kspace = to_kspace(images[:, :, None] * maps, (3, 4, 5))
    mask = sampling_mask(Pattern.KT_GAUSSIAN, (4, FRAMES, *SHAPE[:2]), rate, rng)
    return KSpace(kspace + complex_noise(kspace.shape, rng) / SNR, mask), images, coarse(relative < 1) > 0.7
