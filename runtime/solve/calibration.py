"""What coil maps are estimated from: the centre of k-space, pooled over all frames and encodings."""

from collections.abc import Sequence

import numpy as np
import scipy.fft

from flowinfer.runtime.data.fourier import TINY, resize_centred, unit_phase
from flowinfer.runtime.data.sampling import Sampling

BLUR_POINTS = 2.5
"""The first guess at the maps comes from a Gaussian window of k-space that is this wide."""
MAX_REGULAR_COVERAGE = 0.9


def has_calibration(sampling: Sampling) -> bool:
    """Return False if all samples lie on one coarser lattice, so that image and folded image cannot be told apart."""
    spread = np.abs(scipy.fft.fft2(sampling.mask.any((0, 1)).astype(np.float64))).ravel()
    return not (spread[1:] > (1 - 1e-9) * spread[0]).any()


def is_regular(sampling: Sampling) -> bool:
    """Return True if the frames mostly skip the same points, so that even the mean over time has to be unfolded."""
    seen = sampling.mask.mean((0, 1))
    return bool((seen > 0).mean() < MAX_REGULAR_COVERAGE and np.average(seen, weights=seen) > 0.5)


def spread_planes(readout: int, most: int) -> np.ndarray:
    """Return at most so many readout positions, evenly spread from the first to the last."""
    return np.linspace(0, readout - 1, min(readout, most)).round().astype(int)


def pooled_centre(samples: np.ndarray, sampling: Sampling, band: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return mean k-space ``(Z, Y, C, X)`` and its weights ``(Z, Y)``, both cut to the central ``band``.

    Encodings are first turned to the phase of the reference.
    """
    sums, counts = sampling.sum_over_frames(samples)
    means = sums * (1 / np.where(counts > 0, counts, 1))[..., None, None]
    turns = unit_phase(np.array([np.vdot(mean, means[0]) for mean in means]))
    sums, total = resize_centred(sums, band, (1, 2)), resize_centred(counts.sum(0), band)
    kspace = np.tensordot(turns, sums, 1) / np.where(total > 0, total, 1)[..., None, None]
    # Points seen in few frames carry those frames' flow and noise, so they count less.
    return kspace, (total / (total + 2)).astype(np.float32)


def scaled_centre(samples: np.ndarray, sampling: Sampling, band: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return ``pooled_centre`` of the samples within ``band``, scaled to a peak of 1. No other sample is gridded."""
    encoding, frame, kz, ky = sampling.coordinates
    kz, ky = kz - sampling.shape[2] // 2 + band[0] // 2, ky - sampling.shape[3] // 2 + band[1] // 2
    is_inside = (kz >= 0) & (kz < band[0]) & (ky >= 0) & (ky < band[1])
    shape = (*sampling.shape[:2], band[0], band[1])
    index = np.ravel_multi_index([each[is_inside] for each in (encoding, frame, kz, ky)], shape)
    inside = samples[is_inside]
    inside /= np.abs(inside).max(initial=TINY)
    if not len(inside):
        return np.zeros((*band, *samples.shape[1:]), samples.dtype), np.zeros(band, np.float32)
    return pooled_centre(inside, Sampling(shape, index, sampling.counts[is_inside]), band)


def blurred(kspace: np.ndarray) -> np.ndarray:
    """Keep only the very centre of ``kspace (Z, Y, C, X)``."""
    kz, ky = (np.arange(size, dtype=np.float32) - size // 2 for size in kspace.shape[:2])
    return kspace * np.exp(-np.add.outer(kz**2, ky**2) / (2 * BLUR_POINTS**2))[..., None, None]
