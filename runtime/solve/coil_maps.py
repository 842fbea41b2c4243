"""Coil maps from the scan itself.

k-t patterns have no calibration block, and even pooled over all frames the centre of k-space has holes. So image and
maps are fitted in turn to the acquired points alone, the maps as a short cosine series. Unlike a Fourier series it
need not wrap round, which matters in slabs that the body fills from edge to edge.
"""

import numpy as np
import scipy.fft
import scipy.linalg

from flowinfer.runtime.data.fourier import TINY, resize_centred, to_image, to_kspace, unit_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense, normalise_maps

CALIBRATION_SIZE = 48
MAX_TERMS = 12
ROUNDS = 6
STEPS = 4
ROUGHNESS_PENALTY = 1e-5
IMAGE_DAMPING = 1e-3


def has_calibration(sampling: Sampling) -> bool:
    """False if all samples lie on one coarser lattice, so that image and folded image cannot be told apart."""
    spread = np.abs(scipy.fft.fft2(sampling.mask.any((0, 1)).astype(np.float64))).ravel()
    return not (spread[1:] > (1 - 1e-9) * spread[0]).any()


def estimate_maps(samples: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Maps ``(X, C, Z, Y)`` with a root sum of squares of 1, from ``samples (X, C, N)``.

    Each plane of a 3D scan is fitted on its own, and a 2D scan (``Z = 1``) as one plane.
    """
    if len(samples) > 1 and sampling.shape[2] > 1:
        return np.concatenate([estimate_maps(plane[None], sampling) for plane in samples])
    sums, counts = sampling.sum_over_frames(samples)
    kspace, counts = _pool_encodings(sums, counts)
    if len(samples) == 1:
        return _fit_plane(kspace[0], counts)[None]
    kspace = to_kspace(kspace[:, :, 0].swapaxes(0, 1), axes=(1,))
    return _fit_plane(kspace, np.broadcast_to(counts, kspace.shape[1:])).swapaxes(0, 1)[:, :, None]


def _pool_encodings(sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean k-space ``(X, C, Z, Y)`` and counts ``(Z, Y)``. Encodings are first turned to the phase of the reference."""
    means = sums / np.maximum(counts, 1)[:, None, None]
    turns = unit_phase(np.array([np.vdot(mean, means[0]) for mean in means]))
    total = counts.sum(0)
    return np.tensordot(turns, sums, 1) / np.maximum(total, 1), total


def _cosines(terms: int, size: int, full_size: int) -> np.ndarray:
    """``(terms, size)``: cosines over a little more than the field of view, so their slope at its edge is free."""
    position = (np.arange(size) - size // 2) / size + (full_size // 2 + 0.5) / full_size
    return np.cos(np.pi * np.arange(terms)[:, None] * (0.1 + 0.8 * position)).astype(np.float32)


def _fit_plane(kspace: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Maps ``(C, H, W)`` from mean ``kspace (C, H, W)``, of which ``counts (H, W)`` samples went into each point."""
    full_shape = counts.shape
    shape = [min(size, CALIBRATION_SIZE) for size in full_shape]
    kspace, counts = resize_centred(kspace, shape), resize_centred(counts, shape)
    level = np.abs(kspace).max()
    if level < TINY:
        return np.full((len(kspace), *full_shape), len(kspace) ** -0.5, np.complex64)
    kspace = kspace / level
    # Points seen in few frames carry those frames' flow and noise, so they count less.
    weights = (counts / (counts + 2)).astype(np.float32)
    acquired = counts > 0

    terms = [min(MAX_TERMS, (size + 1) // 2) for size in shape]
    rows, columns = (_cosines(*sizes) for sizes in zip(terms, shape, full_shape, strict=True))
    basis = (rows[:, None, :, None] * columns[None, :, None, :]).reshape(-1, *shape)
    roughness = ((1 + np.add.outer(np.arange(terms[0]) ** 2, np.arange(terms[1]) ** 2)) ** 2).ravel()
    root_weights = np.sqrt(weights[acquired])
    targets = (kspace[:, acquired] * root_weights).T

    maps = _first_maps(kspace)
    image = np.zeros((1, *shape), np.complex64)
    for _ in range(ROUNDS):
        sense = Sense(maps[None])
        image = sense.solve(
            sense.combine((kspace * weights)[None]), weights, start=image, damping=IMAGE_DAMPING, steps=STEPS
        )
        design = to_kspace(basis * image)[:, acquired] * root_weights
        gram = (design.conj() @ design.T).astype(np.complex128)
        gram[np.diag_indices_from(gram)] += ROUGHNESS_PENALTY * max(gram[0, 0].real, TINY) * roughness
        factors = scipy.linalg.cho_factor(gram, check_finite=False)
        series = scipy.linalg.cho_solve(factors, design.conj() @ targets).T.reshape(-1, *terms).astype(np.complex64)
        fitted = rows.T @ series @ columns
        maps = normalise_maps(fitted[None])[0][0]
        image = image * np.linalg.norm(fitted, axis=0)

    rows, columns = (_cosines(count, size, size) for count, size in zip(terms, full_shape, strict=True))
    return normalise_maps((rows.T @ series @ columns)[None])[0][0]


def _first_maps(kspace: np.ndarray) -> np.ndarray:
    """Blurred coil images over their root sum of squares, ``(C, H, W)``."""
    kz, ky = (np.arange(size, dtype=np.float32) - size // 2 for size in kspace.shape[1:])
    window = np.exp(-np.add.outer(kz**2, ky**2) / (2 * 2.5**2))
    return normalise_maps(to_image(kspace * window)[None])[0][0]
