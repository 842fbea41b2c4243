"""The five scores of the CMRx4DFlow challenge, with its background correction. Images are ``(V, T, Z, Y, X)``."""

from itertools import product

import numpy as np
import torch
from skimage.filters import threshold_multiotsu

from flowinfer.runtime.data.encoding import flow_phase, flow_products
from flowinfer.train.evaluation.scores import score_velocity
from flowinfer.train.unrolling.ssim import ssim

SEED = 274612
TRIALS = 100
TRIAL_VOXELS = 10
INLIER_THRESHOLD = 0.1
INTENSITY_CLASSES = 5
ORDER = 3
"""These numbers are all part of the challenge's definition."""
LINEAR_TERMS = 4


def msac_phase(reference: np.ndarray) -> np.ndarray:
    """Return the background phase ``(V - 1, 1, Z, Y, X)`` by MSAC (Fischer et al., MRM 2022).

    It is a cubic through the voxels that lie near the best of many random planes.
    Its random draws, and so the order of the voxels, are part of the challenge's definition.
    """
    relative = (flow_products(reference) / (np.abs(reference[0]) + 1e-9)).transpose(0, 1, 4, 3, 2)
    half_cycles, magnitude = np.angle(relative).mean(1) / np.pi, np.abs(relative).mean(0)
    magnitude = (magnitude / magnitude.max()).mean(0)
    points = np.nonzero(magnitude > threshold_multiotsu(magnitude, INTENSITY_CLASSES)[0])
    powers = sorted((each for each in product(range(ORDER + 1), repeat=3) if sum(each) <= ORDER), key=sum)
    x, y, z = axes = [np.linspace(-1, 1, size) for size in magnitude.shape]
    design = np.stack(
        [np.prod([axis[at] ** n for axis, at, n in zip(axes, points, each, strict=True)], 0) for each in powers], 1
    )
    values = half_cycles[(slice(None), *points)].T

    rng = np.random.RandomState(SEED)
    lowest, inliers = np.full(len(half_cycles), np.inf), np.zeros(values.shape, bool)
    for _ in range(TRIALS):
        drawn = rng.permutation(len(values))[:TRIAL_VOXELS]
        plane = np.linalg.lstsq(design[drawn, :LINEAR_TERMS], values[drawn])[0]
        error = np.abs(values - design[:, :LINEAR_TERMS] @ plane) / 2
        cost = np.minimum(error, INLIER_THRESHOLD).sum(0)
        is_better = cost < lowest
        lowest[is_better], inliers[:, is_better] = cost[is_better], error[:, is_better] < INLIER_THRESHOLD

    phase = np.zeros((len(half_cycles), 1, *reference.shape[2:]), np.float32)
    for number, kept in enumerate(inliers.T):
        for weight, (a, b, c) in zip(np.linalg.lstsq(design[kept], values[kept, number])[0], powers, strict=True):
            phase[number] += np.pi * weight * z[:, None, None] ** c * y[:, None] ** b * x**a
    return phase


def without_background(images: np.ndarray, phase: np.ndarray) -> np.ndarray:
    """Return the images with the ``msac_phase`` taken from each encoding after the first."""
    return np.concatenate([images[:1], images[1:] * np.exp(-1j * phase)])


def challenge_scores(images: np.ndarray, reference: np.ndarray, roi: np.ndarray) -> dict[str, float]:
    """Score images from which the reference's ``msac_phase`` has been removed. Velocity counts in radians."""
    inside, true = images[:, :, roi].astype(np.complex128), reference[:, :, roi].astype(np.complex128)
    # Beyond the filter's reach from the region, the masked images are zero either way.
    z, y, x = (slice(at.min(), at.max() + 1) for at in np.nonzero(roi))
    volumes = (torch.from_numpy(np.abs(each[..., z, y, x]).astype(np.float32)) for each in (images, reference, roi))
    scores = {
        "nRMSE": float(np.sqrt(np.square(np.abs(inside) - np.abs(true)).mean()) / np.abs(true).max()),
        "SSIM": float(ssim(*volumes)),
        "ComplexDiffErr": float(np.linalg.norm(inside - true) / (np.linalg.norm(inside) + np.linalg.norm(true))),
    }
    if len(images) == 1:
        return scores
    velocity = score_velocity(flow_phase(inside), flow_phase(true))
    return scores | {"RelErr": velocity.relative_error, "AngErr": velocity.angle_deg}
