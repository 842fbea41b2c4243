"""Coil maps that are fitted to each plane alone. Models that state ``each-plane`` were trained with these.

Image and maps are fitted in turn to the acquired points, as in JSENSE (Ying and Sheng, MRM 2007), the maps as a short
cosine series. Unlike a Fourier series it need not wrap round, which matters in slabs that the body fills.
"""

import numpy as np
import scipy.linalg

from flowinfer.runtime.data.fourier import TINY, resize_centred, to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.calibration import blurred, pooled_centre
from flowinfer.runtime.solve.sense import Sense, normalise_maps

CALIBRATION_SIZE = 48
MAX_TERMS = 12
ROUNDS = 6
STEPS = 4
ROUGHNESS_PENALTY = 1e-5
IMAGE_DAMPING = 1e-3


def plane_maps(samples: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Return maps ``(C, Z, Y, X)`` with a root sum of squares of 1, from ``samples (N, C, X)``.

    A 2D scan is one plane, in X and Y.
    """
    readout, plane = samples.shape[2], sampling.shape[2:]
    band = [min(size, CALIBRATION_SIZE) for size in plane]
    if plane[0] > 1 or readout == 1:
        pooled = (pooled_centre(samples[..., x : x + 1], sampling, band) for x in range(readout))
        return np.concatenate([_fit_plane(kspace, weights, plane) for kspace, weights in pooled], 3)
    kspace, weights = pooled_centre(samples, sampling, band)
    kspace = resize_centred(to_kspace(kspace, (3,)), [min(readout, CALIBRATION_SIZE)], (3,)).swapaxes(0, 3)
    return _fit_plane(kspace, np.broadcast_to(weights, kspace.shape[:2]), (readout, plane[1])).swapaxes(1, 3)


def _cosines(terms: int, size: int, full_size: int) -> np.ndarray:
    """Return ``(terms, size)``: cosines over more than the field of view, so their slope at its edge is free."""
    position = (np.arange(size) - size // 2) / size + (full_size // 2 + 0.5) / full_size
    return np.cos(np.pi * np.arange(terms)[:, None] * (0.1 + 0.8 * position)).astype(np.float32)


def _fit_plane(kspace: np.ndarray, weights: np.ndarray, plane: tuple[int, ...]) -> np.ndarray:
    """Return maps ``(C, *plane, 1)`` from the centre of mean k-space ``(H, W, C, 1)``."""
    shape, coils = weights.shape, kspace.shape[2]
    if (level := np.abs(kspace).max()) < TINY:
        return np.full((coils, *plane, 1), coils**-0.5, np.complex64)
    kspace, acquired = kspace / level, weights > 0

    terms = [min(MAX_TERMS, (size + 1) // 2) for size in shape]
    rows, columns = (_cosines(*sizes) for sizes in zip(terms, shape, plane, strict=True))
    basis = (rows[:, None, :, None] * columns[None, :, None, :]).reshape(-1, *shape)
    roughness = ((1 + np.add.outer(np.arange(terms[0]) ** 2, np.arange(terms[1]) ** 2)) ** 2).ravel()
    root_weights = np.sqrt(weights[acquired])
    targets = kspace[acquired][..., 0] * root_weights[:, None]

    maps = normalise_maps(Sense(np.ones((coils, *shape, 1), np.complex64)).coil_images(blurred(kspace)))[0]
    image = np.zeros((*shape, 1), np.complex64)
    for _ in range(ROUNDS):
        sense = Sense(maps)
        back_projection = sense.combine(kspace * weights[..., None, None])
        image = sense.solve(back_projection, weights, start=image, damping=IMAGE_DAMPING, steps=STEPS)
        design = to_kspace(basis * image[..., 0])[:, acquired] * root_weights
        gram = (design.conj() @ design.T).astype(np.complex128)
        gram[np.diag_indices_from(gram)] += ROUGHNESS_PENALTY * max(gram[0, 0].real, TINY) * roughness
        factors = scipy.linalg.cho_factor(gram, check_finite=False)
        series = scipy.linalg.cho_solve(factors, design.conj() @ targets).T.reshape(-1, *terms).astype(np.complex64)
        fitted = (rows.T @ series @ columns)[..., None]
        maps, image = normalise_maps(fitted)[0], image * np.linalg.norm(fitted, axis=0)

    rows, columns = (_cosines(count, size, size) for count, size in zip(terms, plane, strict=True))
    return normalise_maps((rows.T @ series @ columns)[..., None])[0]
