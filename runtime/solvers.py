"""Solve one slab. ``samples`` is ``(X, C, N)``, ``maps`` ``(X, C, Z, Y)`` and the result ``(V, T, X, Z, Y)``."""

import numpy as np

from flowinfer.runtime.coil_maps import estimate_maps
from flowinfer.runtime.engine import OnnxModel
from flowinfer.runtime.fourier import unit_phase
from flowinfer.runtime.preparation import prepare, static_images
from flowinfer.runtime.residual import Fit
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.sense import Sense, normalise_maps

CG_STEPS = 30
CG_DAMPING = 0.015


def solve_slab(
    samples: np.ndarray, maps: np.ndarray | None, sampling: Sampling, model: OnnxModel | None, threads: int = 1
) -> tuple[np.ndarray, Fit]:
    """Images and how well they fit. Without ``maps`` they are estimated; without a ``model`` this is CG-SENSE."""
    # Every slab is solved at a scale of 1, where float32 squares neither overflow nor vanish.
    scale = np.abs(samples).max()
    samples = samples / scale if scale > np.finfo(np.float32).tiny else np.zeros_like(samples)
    maps, shading = normalise_maps(estimate_maps(samples, sampling) if maps is None else maps)
    static = static_images(samples, maps, sampling)
    if model is None:
        images = cg_sense(samples, maps, sampling)
    else:
        images = _through_model(samples, maps, sampling, static, model, threads)
    fit = Fit.of(images, static, samples, maps, sampling).scaled(float(scale))
    with np.errstate(all="ignore"):  # The fit reports images that have diverged.
        images *= shading * scale
    return images, fit


def cg_sense(samples: np.ndarray, maps: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Least squares, each image on its own, so nothing leaks between frames or encodings."""
    sense = Sense(maps)
    images = sense.adjoint(samples, sampling)
    # Full sampling needs no damping and so gets none.
    damping = CG_DAMPING * (1 - 1 / sampling.rate)
    for frame in np.ndindex(images.shape[:2]):
        start = np.zeros_like(images[frame])
        images[frame] = sense.solve(images[frame], sampling.mask[frame], start=start, damping=damping, steps=CG_STEPS)
    return images


def _through_model(
    samples: np.ndarray, maps: np.ndarray, sampling: Sampling, static: np.ndarray, model: OnnxModel, threads: int
) -> np.ndarray:
    def run(samples: np.ndarray, sampling: Sampling, static: np.ndarray) -> np.ndarray:
        prepared = prepare(samples, maps, sampling, static)
        with np.errstate(all="ignore"):
            return model.run(prepared.inputs, threads)[0] * prepared.unit

    encodings, per_group = sampling.shape[0], model.info.max_encodings - 1
    if encodings <= per_group + 1:
        return run(samples, sampling, static)
    parts: list[np.ndarray] = []
    for first in range(1, encodings, per_group):
        group = [0, *range(first, min(first + per_group, encodings))]
        group_sampling, positions = sampling.select(group)
        images = run(samples[..., positions], group_sampling, static[group])
        # Each group has its own estimate of the reference. Keep the phase against that, whose errors it shares.
        parts.append(images[1:] * unit_phase(parts[0][0] * images[0].conj()) if parts else images)
    return np.concatenate(parts)
